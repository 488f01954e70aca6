"""Replay, forks and exported runs."""

import asyncio
import json
import random
import shutil
from pathlib import Path

import pytest
from serving import DESK
from support import Witness, cli, cli_json, completion, solo

from catherd import Agent, Contract, ModelError, Step, Team, ToolContext, UsageError, Workflow, tool
from catherd.testing import ScriptedModel, answer, assert_replays, call


def desk(script=None, *, instructions="You pay.", approval="args.amount > 100", checks=(), amount="input.amount"):
    witness = Witness()

    @tool(effect="read")
    def lookup() -> int:
        witness.add("looked")
        return len(witness.lines)

    @tool(approval=approval, undo=lambda args, result: witness.add("undone"))
    def pay(amount: int) -> str:
        witness.add(f"paid {amount}")
        return "receipt"

    def paying(talk):
        return call("pay", **json.loads(talk.turns[0].text.rpartition("Input: ")[2]))

    model = ScriptedModel(*(script or (call("lookup"), paying, answer(done=True))))
    agents = [
        Agent("cashier", instructions=instructions, handles=["pay"], tools=[lookup, pay]),
        Agent("mailer", run=lambda task: witness.add("told") or {}, handles=["tell"]),
    ]
    contracts = [Contract("pay", objective="Pay.", checks=checks), Contract("tell")]
    steps = {"pay": Step("pay", input={"amount": f"${{{{ {amount} }}}}"}), "tell": Step("tell", needs=["pay"])}
    team = Team(agents, contracts, [Workflow("desk", steps=steps)], models={"default": model})
    team.model, team.witness = model, witness
    return team


@pytest.mark.parametrize("ending", ["approved", "edited", "rejected", "waiting", "cancelled"])
async def test_a_replay_ends_as_the_run_did_and_calls_nothing(ending):
    team = desk()
    result = await team.run("desk", {"amount": 500})
    endings = {
        "approved": team.approve,
        "edited": lambda review: team.approve(review, args={"amount": 5}),
        "rejected": lambda review: team.reject(review, "No."),
        "waiting": lambda review: team.result(result.run_id),
        "cancelled": lambda review: team.cancel(result.run_id),
    }
    result, again = await endings[ending](result.reviews[0].id), desk()
    again.witness.take()
    found = await again.replay(result.run_id)
    assert (found.divergence, found.result.status, found.result.usage) == (None, result.status, result.usage)
    assert (again.model.requests, again.witness.lines, len(await again.runs())) == ([], [], 1)


@pytest.mark.parametrize(
    ("change", "task", "step", "what"),
    [
        ({"amount": "input.amount + 1"}, "desk/pay", "its start", "`input` differs"),
        ({"instructions": "You pay gladly."}, "desk/pay", "its prompt", "`system` differs"),
        ({"approval": True}, "desk/pay", "a review", "it asks a person"),
        ({"checks": ["!output.done"]}, "desk/pay", "its checks", "`failed checks` differs"),
    ],
)
async def test_against_a_changed_team_it_names_the_first_step_that_diverges(change, task, step, what):
    run_id = (await desk().run("desk", {"amount": 5})).run_id
    Witness().take()
    found = (await desk(**change).replay(run_id)).divergence
    assert (found.task, found.step, found.what[: len(what)], Witness().lines) == (task, step, what, [])


@pytest.mark.parametrize("seed", range(40))
async def test_a_race_between_branches_is_replayed_as_it_went(seed):
    class Uneven(ScriptedModel):
        async def complete(self, request):
            await asyncio.sleep(chance.random() / 100)
            if chance.random() < 0.15:
                raise ModelError("down")
            return await super().complete(request)

    chance, read = random.Random(seed), tool(lambda n: n, name="read", effect="read")
    model = Uneven(call("read", n=1), call("read", n=2), answer())
    flow = Workflow("flow", steps={"each": Step("job", for_each="[1, 2, 3, 4, 5].map(n, {'n': n})", parallel=3)})
    job = Contract("job", objective="Work.", recovery={"retries": seed % 2, "backoff": 0})
    team = Team([Agent("a", model=model, handles=["job"], tools=[read])], [job], [flow])
    result = await team.run("flow")
    found = await team.replay(result.run_id)
    assert (found.divergence, found.result.error, found.result.usage) == (None, result.error, result.usage)


@pytest.mark.parametrize(("step", "calls", "lines"), [("pay", 3, ["looked"]), ("pay@2", 2, []), ("tell", 0, [])])
async def test_a_fork_is_live_from_its_step_and_simulates_effects(step, calls, lines):
    first = desk()
    result = await first.approve((await first.run("desk", {"amount": 500})).reviews[0].id)
    first.witness.take()
    team = desk(checks=["results.pay == 'receipt'"])
    fork = await team.fork(result.run_id, step)
    assert (fork.basis, len(team.model.requests), team.witness.lines) == ("verified", calls, lines)
    assert (fork.simulated, result.simulated) == (True, False)
    assert (await team.replay(fork.run_id)).divergence is None


@pytest.mark.parametrize(("checks", "lines"), [([], []), (["false"], ["paid 5", "told"])], ids=["stands", "undone"])
async def test_a_fork_with_real_effects_repeats_none_that_stands(checks, lines):
    result = await desk(checks=checks).run("desk", {"amount": 5})
    Witness().take()
    assert ((await desk().fork(result.run_id, "pay@3", effects=True)).basis, Witness().lines) == ("verified", lines)
    with pytest.raises(UsageError, match="has been revised"):
        await desk().fork(result.run_id, "pay", effects=True)


async def test_a_fork_knows_a_python_agents_work_by_its_input_and_not_by_its_place():
    def team(step, names):
        payer = Agent("payer", run=lambda task: Witness().add(task.input["to"]) or task.input, handles=["pay"])
        steps = {"first": Step("pay", input={"to": "x"}), step: Step("pay", for_each=f"{names}.map(n, {{'to': n}})")}
        flow = Workflow("flow", steps=steps, output=f"${{{{ steps.{step}.output.map(o, o.to) }}}}")
        return Team([payer], [Contract("pay")], [flow])

    result = await team("each", ["a", "b"]).run("flow")
    Witness().take()
    fork = await team("renamed", ["b", "c", "b"]).fork(result.run_id, "first", effects=True)
    assert (fork.output, sorted(Witness().lines)) == (["b", "c", "b"], ["b", "c"])


async def test_a_fork_repeats_an_idempotent_effect_under_its_first_key_and_does_not_undo_it():
    @tool(effect="idempotent", undo=lambda args, result: Witness().add("undone"))
    def put(context: ToolContext) -> None:
        Witness().add(context.idempotency_key)

    result = await solo(call("put"), answer(), tools=[put]).run("job")
    await solo(call("put"), answer(), tools=[put], checks=["false"]).fork(result.run_id, "job", effects=True)
    first, second = Witness().lines
    assert first == second


def test_a_replay_sees_a_change_in_a_helper_of_a_python_agent(write):
    team = "agents: {a: {run: 'tools:a', effect: read, handles: [job]}}\ncontracts: {job: {}}\n"
    code = "from rates import rate\ndef a(task):\n    return {'rate': rate()}\n"
    write({"team.yaml": team, "tools.py": code, "rates.py": "def rate():\n    return 1\n"})
    run_id = cli_json("run", "job")["run_id"]
    assert cli("replay", run_id).returncode == 0
    write({"rates.py": "def rate():\n    return 2\n"})
    assert "`output` differs" in cli("replay", run_id).stdout


async def test_an_export_hides_a_secret_in_any_part_of_the_team_and_keeps_its_schemas():
    key, shape = "sk-" + "a1" * 12, {"type": "object", "properties": {"password": {"type": "string"}}}
    team = solo(answer(), checks=[f"'{key}' != ''"], input=shape)
    exported = await team.export((await team.run("job")).run_id)
    assert key.encode() not in exported
    assert json.loads(exported)["definition"]["contracts"]["job"]["input"]["properties"] == shape["properties"]


async def test_a_fork_that_fails_undoes_nothing_of_the_run_that_it_came_from():
    result = await desk().run("desk", {"amount": 5})
    Witness().take()
    for effects in (False, True):
        assert (await desk(checks=["false"]).fork(result.run_id, "pay@3", effects=effects)).status == "failed"
    assert Witness().lines == []


async def test_a_simulation_does_not_approve_a_read():
    team = solo(call("peek"), answer(), tools=[tool(lambda: "private", name="peek", effect="read", approval=True)])
    fork = await team.fork((await team.run("job")).run_id, "job")
    assert (fork.status, (await team.approve(fork.reviews[0].id)).status) == ("waiting", "succeeded")


def test_an_exported_run_has_no_secrets_opens_elsewhere_and_serves_as_a_test(write, server, monkeypatch):
    write({f"desk/{name}": text for name, text in DESK.items()})
    monkeypatch.setenv("SHOP_TOKEN", "our own words")
    server.script = [completion(final_answer={"cause": "late"})]
    given = {"order": "A1", "amount": 4, "complaint": f"Use our own words or sk-{'a1' * 12}."}
    result = cli_json("run", "refund_desk", "--team", "desk", "--input", json.dumps(given))
    Path("run.json").write_text(exported := cli("export", result["run_id"], "--team", "desk").stdout)
    assert "Use [redacted secret] or [redacted secret]" in exported and "own words" not in exported

    shutil.rmtree("desk/.catherd")
    monkeypatch.delenv("MODEL_URL")
    assert "refund({" in cli("show", "run.json").stdout
    assert assert_replays(Team.load("desk"), "run.json").output == result["output"]
    write({"desk/tools.py": DESK["tools.py"].replace("We have paid", "We paid")})
    done = cli("replay", "run.json", "--team", "desk")
    assert (done.returncode, "refund_desk/tell, at its checks: `output` differs" in done.stdout) == (1, True)
    write({"run.json": '{"format": 1}'})
    assert "is not a run that" in cli("show", "run.json").stderr
