"""What users of a released version count on: its names, and its stores."""

import shutil

import pytest
from support import ROOT, Witness

import catherd
import catherd.testing
from catherd import Team
from catherd.testing import ScriptedModel, answer, assert_replays

NAMES = {
    catherd: """Agent AgentTask Answer Blocked CallError CatherdError Check Contract Ground Guard InputError Limits Model
        ModelError NotDone NotFoundError Recovery Reply Report Request Resource Result Review Sandbox Source Step StoreError
        Team TeamError Tool ToolCall ToolContext Usage UsageError Workflow built_in mcp_tools tool""",
    catherd.testing: "ScriptedModel answer assert_replays call every_crash survive",
}


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_the_public_names(module):
    assert sorted(name for name in module.__all__ if getattr(module, name)) == NAMES[module].split()


@pytest.mark.parametrize("version", ["0.1.0"])
async def test_a_released_store_opens_whole_and_its_waiting_run_goes_on(version):
    """Each store has a run that paid 40, one that failed, one that waits to pay 250, and an entry of context."""
    shutil.copytree(ROOT / "tests" / "released" / "desk", "desk")
    shutil.copy(ROOT / "tests" / "released" / f"{version}.db", "store.db")
    team = Team.load("desk", models={"default": ScriptedModel(answer(paid=250))}, store="../store.db")
    runs = {run.status: run.run_id for run in await team.runs()}
    assert (await team.result(runs["failed"])).error.code == "declined"
    assert (await team.run("desk", {"amount": 40}, key="first", user="u1")).run_id == runs["succeeded"]
    assert assert_replays(team, runs["succeeded"]).output == {"paid": 40}
    assert [entry.value for entry in await team.context("s1", user="u1")] == ["gold"]
    [review] = await team.reviews()
    result = await team.approve(review.id)
    assert (result.run_id, result.output, Witness().lines) == (runs["waiting"], {"paid": 250}, ["paid 250"])
