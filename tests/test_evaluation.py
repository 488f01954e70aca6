"""Evaluation, spending, failures, breaking changes and tidying up."""

import asyncio
import json
import subprocess
import time
from itertools import count
from pathlib import Path

import pytest
from support import HOSTED, Witness, cli, cli_json, completion, solo

from catherd import Agent, Contract, InputError, Team, UsageError, tool
from catherd.insight.statistics import fewer, interval
from catherd.testing import ScriptedModel, answer, call


def number(talk):
    return json.loads(talk.turns[0].text.rpartition("Input: ")[2])["n"]


async def test_an_evaluation_tells_right_from_wrong_from_failed_with_effects_simulated_and_no_cache():
    witness, flips = Witness(), count()

    def reply(talk):
        return answer(n={1: 2, 2: 5, 3: -1}.get(number(talk)) or 8 + next(flips) % 2, more="ignored")

    pay = tool(lambda: witness.add("paid"), name="pay", approval=True)
    team = solo(call("pay"), reply, tools=[pay], checks=["output.n > 0 && results.pay == 'ok'"])
    cases = [{"input": {"n": n}, "expected": {"n": 2 * n}, "results": {"pay": "ok"}} for n in (1, 2, 3, 4)]
    found = await team.evaluate("job", cases, repeat=4, scorer=lambda input, output, expected: output["n"] < 5)
    assert (found.verified, found.right, found.always, found.wrong) == (0.75, 6 / 16, 0.25, 6)
    assert (found.failures, found.score, witness.lines, await team.runs()) == ({"check_failed": 4}, 1 / 3, [], [])
    assert found.interval[0] < 0.4 and found.interval[1] < 1  # four cases say little, however often they are run
    cached = solo(answer(), cache=True)
    assert (await cached.evaluate("job", [{}], repeat=3, parallel=1)).usage.model_calls == 3


async def test_a_judge_scores_and_a_bad_case_is_refused_before_any_run():
    judge = Agent("judge", run=lambda task: {"score": task.input["output"]["n"] / 10}, effect="read", handles=["rate"])
    worker = Agent("worker", model=(model := ScriptedModel(answer(n=7))), handles=["job"])
    team = Team([judge, worker], [Contract("rate"), Contract("job", objective="Work.")])
    with pytest.raises(InputError, match="case 2: input"):
        await team.evaluate("job", [{}, {"input": 5}])
    assert model.requests == []
    assert (await team.evaluate("job", [{}], judge="rate")).score == 0.7


async def test_an_evaluation_makes_up_no_answer_for_an_agent_that_it_does_not_run():
    team = Agent("mailer", run=lambda task: Witness().add("sent") or {}).team(Contract("job"))
    found = await team.evaluate("job", [{}, {"results": {"mailer": {}}}])
    assert (found.verified, found.failures, Witness().lines) == (0.5, {"not_simulated": 1}, [])
    with pytest.raises(InputError, match=r"case 1: results: .*'mailr'"):
        await team.evaluate("job", [{"results": {"mailr": {}}}])


def test_the_statistics_agree_with_the_textbook():
    assert interval([(1, 1)] * 81 + [(0, 1)] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-3)  # Wilson
    assert fewer([(1, 4, 3, 4)]) == pytest.approx(17 / 70)  # Fisher, one-sided


TEAM = HOSTED + "agents: {a: {handles: [job], instructions: Be good.}}\ncontracts: {job: {objective: Work.}}\n"


def commit():
    for args in (["init", "-q"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Add"]):  # fmt: skip
        subprocess.run(["git", *args], check=True)


def test_the_command_fails_below_a_threshold_or_on_a_regression_beyond_noise(write, server):
    cases = "".join(json.dumps({"input": {"n": n}, "expected": {"ok": True}}) + "\n" for n in range(10))
    write({"team.yaml": TEAM, "cases/job.jsonl": cases})
    commit()

    def script(request):
        system, task = (message["content"] for message in request["messages"])
        return completion(final_answer={"ok": "good" in system or ("fair" in system and "0" not in task)})

    server.script = script
    Path("saved.json").write_text(cli("eval", "job", "--json").stdout)
    write({"team.yaml": TEAM.replace("good", "fair")})
    assert [cli("eval", "job", *more).returncode for more in (["--against", "HEAD"], ["--min", 0.95])] == [0, 1]
    write({"team.yaml": TEAM.replace("good", "bad")})
    done = cli("eval", "job", "--against", "saved.json")
    assert (done.returncode, "beyond noise" in done.stdout) == (1, True)
    write({"cases/job.jsonl": '{"input": {}}\n\n{"inptu": {}}\n'})
    assert "job.jsonl:3: Object contains unknown field `inptu`" in cli("eval", "job").stderr


async def test_spending_is_grouped_and_set_against_the_period_before():
    model = ScriptedModel([call("a"), call("b")], answer())
    tools = [tool(lambda: 1, name=name, effect="read") for name in "ab"]
    team = solo(
        tools=tools, team={"models": {"default": {"use": "m", "price": {"input": 1e6, "output": 1e6}}, "m": model}}
    )
    used = (await team.run("job")).usage
    await asyncio.sleep(1)
    await asyncio.gather(team.run("job"), team.run("job"))
    [row] = await team.cost("agent", last=0.9)
    assert (row.name, row.now.cost, row.before.cost) == ("worker", 2 * used.cost, used.cost)
    assert {row.name: row.now.model_calls for row in await team.cost("tool")} == {"a": 1.5, "b": 1.5, "final_answer": 3}
    assert time.strftime("%Y-%m-%d", time.gmtime()) in cli("cost", "--by", "day").stdout


async def test_failures_are_grouped_by_their_cause_and_not_by_their_particulars():
    def body(task):
        if task.input["n"] < 3:
            raise LookupError(f"order 'A{task.input['n']}' is locked since 10:0{task.input['n']}")
        return task.input

    team = Agent("a", run=body, effect="read").team(Contract("job", checks=["output.n > 4"]))
    results = [await team.run("job", {"n": n}) for n in range(6)]
    found = cli_json("failures")
    assert [(cause["code"], cause["count"]) for cause in found] == [("agent_error", 3), ("check_failed", 2)]
    assert found[1]["runs"] == [results[4].run_id, results[3].run_id]


async def test_a_shift_raises_one_alert():
    watch = {"fields": ["label"], "period": 1, "baseline": 60}
    team = Agent("a", run=lambda task: task.input, effect="read").team(Contract("job", watch=watch))
    async with team:
        await asyncio.gather(*(team.run("job", {"label": "a"}) for _ in range(15)))
        await asyncio.sleep(1.1)
        await asyncio.gather(*(team.run("job", {"label": "b"}) for _ in range(15)))
        assert [each.shifted for each in await team.drift()] == [True]
        assert await team.dead_letters() == []
    assert [each["message"] for each in cli_json("alerts")] == ["job.label: b went from 0% to 100%"]


FIELDS = "{type: object, required: [a], properties: {a: {type: integer}, b: {enum: [x, y]}}}"


@pytest.mark.parametrize(
    ("side", "old", "new", "breaks"),
    [
        ("input", "required: [a]", "required: [a, b]", "input.b can be missing"),
        ("input", "[x, y]", "[x]", "input.b can be other than"),
        ("input", "integer", "integer, maximum: 9", "maximum 9"),
        ("input", ", b: {enum: [x, y]}", "", "input.b is not allowed"),
        ("input", "integer}", "[number, string]}, c: {}", None),
        ("input", "enum: [x, y]", "type: integer", "input.b can be string"),
        ("input", "enum: [x, y]", "type: string", None),
        ("input", "type: integer", "allOf: [{$ref: '#/properties/a/$defs/n'}], $defs: {n: {type: number}}", None),
        ("input", "type: integer", "$ref: '#/properties/a/allOf/0', allOf: [{type: integer}], minimum: 1", "minimum 1"),
        ("input", "required: [a]", "required: [a, b], anyOf: [{required: [a]}]", "input.b can be missing"),
        ("input", "required: [a]", "required: [a], dependentRequired: {a: [b]}", "dependentRequired"),
        (
            "output",
            "type: integer",
            "allOf: [{$ref: '#/properties/a/$defs/n'}], $defs: {n: {type: string}}",
            "a can be string",
        ),
        ("output", "required: [a]", "required: []", "output.a can be missing"),
        ("output", "integer", "number", "output.a can be number"),
        ("output", "[x, y]", "[x, y, z]", "output.b can be other than"),
        ("output", "integer}", "integer, maximum: 9}, c: {}", None),
    ],
)
def test_a_breaking_change_needs_a_new_major_version(write, side, old, new, breaks):
    def load(schema, version="1.1"):
        write(
            {"team.yaml": TEAM.replace(HOSTED, "").replace("Work.", f"Work., version: '{version}', {side}: {schema}")}
        )
        return Team.load()

    before = load(FIELDS, "1.0")
    load(FIELDS.replace(old, new))
    said = [fault.message for fault in Team.check(against=before)]
    assert [bool(breaks) and breaks in each for each in said] == [True] * bool(breaks), said
    load(FIELDS.replace(old, new), "2.0")
    assert Team.check(against=before) == []


def test_check_compares_python_types_with_a_git_revision(write):
    shapes = "from pydantic import BaseModel\nclass Node(BaseModel):\n    size: int\n    next: 'Node | None'\n"
    write({"desk/team.yaml": TEAM.replace(HOSTED, "").replace("Work.", "Work., output: 'shapes:Node'"), "desk/shapes.py": shapes})  # fmt: skip
    commit()
    assert cli("check", "--team", "desk", "--against", "HEAD").returncode == 0
    write({"desk/shapes.py": shapes.replace("int", "str")})
    done = cli("check", "--team", "desk", "--against", "HEAD")
    assert (done.returncode, done.stdout.startswith("team.yaml:2: contracts.job.output")) == (2, True)
    assert "cannot read the revision" in cli("check", "--team", "desk", "--against=--nope").stderr


def asking():
    def act(talk):
        return call("pay") if "wait" in talk.turns[0].text else call("remember", conclusion=talk.turns[0].text)

    return solo(act, answer(), tools=[tool(lambda: 1, name="pay", approval=True)], agent={"memory": True})


async def test_prune_takes_only_old_runs_that_have_ended(monkeypatch):
    monkeypatch.setattr("catherd.store.upkeep.BATCH", 2)
    async with asking() as team:
        old = [await team.run("job", {"do": do}) for do in ("a", "wait", "b", "c")]
        await asyncio.sleep(0.5)
        new = await team.run("job")
        assert await team.prune(0.4) == 3
        assert ({run.run_id for run in await team.runs()}, await team.records(old[0].run_id)) == ({old[1].run_id, new.run_id}, [])  # fmt: skip
        assert (await team.approve(old[1].reviews[0].id)).status == "succeeded"


async def test_an_erased_session_leaves_no_trace_in_the_file():
    async with asking() as team:
        await team.put_context("c", "forget-me", label="l", session="s")
        await team.run("job", {"text": "keep-me"}, session="other")
        await team.run("job", {"text": "forget-me"}, session="s")
        waiting = await team.run("job", {"do": "wait"}, session="s")
        with pytest.raises(UsageError, match=waiting.run_id):
            await team.erase("s")
        await team.cancel(waiting.run_id)
        assert await team.erase("s") == 2
        stored = b"".join(path.read_bytes() for path in Path(".catherd").iterdir())
    assert (b"forget-me" in stored, b"keep-me" in stored) == (False, True)


async def test_a_session_is_erased_from_corrections_that_outlived_their_runs():
    async with asking() as team:
        result = await team.run("job", {"text": "forget-me"}, session="s")
        await team.override(result.run_id, {"better": True}, reason="Wrong.")
        assert (await team.prune(0), len(await team.corrections())) == (1, 1)
        await team.erase("s")
        assert await team.corrections() == []


async def test_a_backup_of_a_store_in_use_is_whole():
    async with asking() as team:
        waiting = await team.run("job", {"do": "wait"})
        await asyncio.gather(team.back_up("copy.db"), *(team.run("job") for _ in range(50)))
        with pytest.raises(UsageError, match="exists already"):
            await team.back_up("copy.db")
    assert (await asking().apart(Path("copy.db")).approve(waiting.reviews[0].id)).status == "succeeded"
