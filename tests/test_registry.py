"""Routing among agents, remote agents over real HTTP, and the design review."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from aiohttp.test_utils import TestServer
from support import cli, cli_json

from catherd import Agent, Answer, Contract, NotFoundError, Step, Team, UsageError, Workflow
from catherd.remote import application

TOKEN = "a-secret-token"


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("AGENT_TOKEN", TOKEN)


@asynccontextmanager
async def served(body, version="1.0"):
    async with TestServer(application(body, {"job": version}, TOKEN), host="127.0.0.1") as server:
        yield str(server.make_url("/"))


def named(name):
    return Agent(name, run=lambda task: {"by": name}, effect="read", handles=["job"])


def pair(*crew):
    flow = Workflow("w", steps={"all": Step("job", for_each="[{'n': 1}, {'n': 2}, {'n': 3}]", parallel=1)})
    return Team(crew or [named("stable"), named("canary")], [Contract("job")], [flow])


async def test_weights_give_a_canary_and_a_rollback_and_a_run_keeps_its_choice():
    async def shares():
        results = await asyncio.gather(*(team.run("w") for _ in range(100)))
        return Counter(" ".join({each["by"] for each in result.output}) for result in results)

    async with pair() as team:
        assert await shares() == {"stable": 100}
        await team.weigh("job", {"stable": 70, "canary": 30})
        split = await shares()
        assert (split.keys(), 8 < split["canary"] < 55) == ({"stable", "canary"}, True)
        await team.weigh("job", {})
        assert await shares() == {"stable": 100}
        with pytest.raises(NotFoundError, match="did you mean 'canary'"):
            await team.weigh("job", {"canry": 1})


async def test_an_unwell_agent_is_passed_over():
    team = pair(Agent("broken", run=lambda task: 1 / 0, effect="read", handles=["job"]), named("spare"))
    assert [(await team.run("job")).status for _ in range(5)] == ["failed"] * 3 + ["succeeded"] * 2
    assert [(each.name, each.healthy, each.contracts["job"].weight) for each in await team.registry()] == [
        ("broken", False, 100),
        ("spare", True, 0),
    ]


async def test_agents_join_and_leave_while_a_run_goes_on():
    async def remote(task):
        assert [each.load for each in await team.registry()] == [0, 1]
        await team.leave("guest")
        return {"by": "guest"}

    async with served(remote, "1.2") as url, pair(named("stable")) as team:
        await team.join("guest", url, {"job": "2.0"}, token="${{ env.AGENT_TOKEN }}")
        with pytest.raises(NotFoundError, match=r"for 'job' 1\.0"):
            await team.weigh("job", {"guest": 1})
        with pytest.raises(UsageError, match="no secrets"):
            await team.join("guest", url, {"job": "1.2"}, token=TOKEN)
        await team.join("guest", url, {"job": "1.2"}, token="${{ env.AGENT_TOKEN }}")
        await team.weigh("job", {"guest": 1})
        assert [each["by"] for each in (await team.run("w")).output] == ["guest", "stable", "stable"]


def calling(url, token="${{ env.AGENT_TOKEN }}", **contract):
    return Team(
        [Agent("far", url=url, token=token, handles=["job"])], [Contract("job", checks=["output.n > 0"], **contract)]
    )


async def test_the_output_of_a_remote_agent_is_verified_like_any_other():
    async with served(lambda task: Answer(task.input, "Echoed.", 0.5) if task.input else task.decline("Empty.")) as url:
        team = calling(url, TOKEN)
        report = (await team.run("job", {"n": 1})).report
        assert (report.output, report.summary, report.confidence) == ({"n": 1}, "Echoed.", 0.5)
        assert [(await team.run("job", given)).error.code for given in ({"n": 0}, {})] == ["check_failed", "declined"]
        assert TOKEN.encode() not in team.store.read_bytes()
        assert "401" in (await calling(url, "wrong").run("job", {"n": 1})).error.message
        assert "409" in (await calling(url, version="2.0").run("job", {"n": 1})).error.message
    assert "cannot reach" in (await team.run("job", {"n": 1})).error.message


async def test_a_remote_agent_that_breaks_off_is_in_doubt():
    async with served(lambda task: 1 / 0) as url:
        assert [review.kind for review in (await calling(url).run("job")).reviews] == ["in_doubt"]


TEAM = """
agents:
  a: {handles: [ping], emits: [pinged], tools: [one, two, three, four]}
  b: {run: "tools:echo", handles: [pong, strict], emits: [ponged]}
  c: {run: "tools:echo", handles: [pong]}
contracts:
  ping:
    objective: Ping.
    on: [ponged]
    forbidden_tools: [four]
    output: {properties: {n: {type: string}}, required: [n]}
  pong: {on: [pinged]}
  strict: {input: {properties: {n: {type: integer}}}}
workflows:
  w:
    steps:
      first: {contract: ping}
      second: {contract: pong, input: "${{ steps.first.output }}"}
"""
TOOLS = """
from catherd import tool
def echo(task): return task.input
one, two, three, four = (tool(lambda: 1, name=name, tags=[f"{name}:x"]) for name in ("one", "two", "three", "four"))
"""


def test_the_design_review_advises_and_an_input_that_cannot_fit_is_a_fault(write):
    write({"team.yaml": TEAM, "tools.py": TOOLS})
    done = cli("check")
    advice = ["none of its contracts allows 'four'", "spans 4 kinds", "has no checks", "ping → pong → ping"]
    assert (done.returncode, [text in line for text, line in zip(advice, done.stderr.splitlines(), strict=True)]) == (
        0,
        [True] * 4,
    )
    assert len(cli_json("check", "--strict", status=2)) == 4
    write({"team.yaml": TEAM.replace("contract: pong", "contract: strict")})
    [fault] = cli_json("check", status=2)
    assert (fault["line"], fault["message"]) == (
        17,
        "cannot fit the input of 'strict': input.n is string, and must be integer",
    )


def test_the_graph_the_registry_and_dead_letters_on_the_command_line(write):
    write({"team.yaml": TEAM, "tools.py": TOOLS})
    drawn = cli("graph").stdout
    assert [text in drawn for text in ("flowchart LR", '{{"pinged"}}', "-- emits -->", '("w.second")')] == [True] * 4
    assert cli("weigh", "pong", "c=1").returncode == 0
    assert [each["contracts"].get("pong", {}).get("weight") for each in cli_json("agents")] == [None, 0, 1]
    assert cli_json("publish", "pinged", "--payload", '{"n": 1}')["output"]["outputs"] == {"pong": {"n": 1}}
    cli_json("publish", "nobody")
    [letter] = cli_json("dead-letters")
    assert cli_json("dead-letters", "--discard", letter["id"]) == []


@pytest.mark.parametrize(
    ("url", "version", "said"), [("nowhere", "1", "^`url` should"), ("http://a", "²", "a version")]
)
async def test_a_bad_join_is_refused_in_plain_words(url, version, said):
    with pytest.raises(UsageError, match=said):
        await Agent("a", run=lambda task: {}).team(Contract("job")).join("b", url, {"job": version})
