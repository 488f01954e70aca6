"""Coordinators, acceptors, rivals, and tasks that are done once."""

import asyncio
import os

import pytest
from support import Witness, heard, solo

from catherd import Agent, Answer, Contract, NotDone, Step, Team, TeamError, Workflow, tool
from catherd.testing import ScriptedModel, answer, call, every_crash


def said(model):
    return repr([(talk.system, talk.turns) for talk in model.requests])


def office(boss, worker, *, tools=("read_file",), held=("a", "b"), plan=None, **team):
    crew = [
        Agent("boss", model=boss, handles=["plan"], delegates=["read"], sources=held, instructions="BOSS-ONLY"),
        Agent("worker", model=worker, handles=["read"], tools=tools, sources=["a", "b"]),
    ]
    contracts = [
        Contract("plan", objective="Plan.", **(plan or {})),
        Contract("read", objective="Read.", input={"properties": {"n": {"type": "integer"}}}),
    ]
    return Team(crew, contracts, sources={"a": "a.md", "b": "b.md"}, **team)


@pytest.fixture(autouse=True)
def files(write):
    write({"a.md": "RAW-A", "b.md": "RAW-B"})
    os.utime("a.md", (1, 1))


async def test_a_coordinator_sees_summaries_and_its_workers_see_only_their_task():
    async def meet(talk):
        await barrier.wait()
        return [call("read_file", path="a.md"), call("read_file", path="b.md")]

    def read_first(talk):
        return call("read_report", task=talk.turns[-2].text.split('"')[3])

    barrier = asyncio.Barrier(2)
    worker = ScriptedModel(meet, answer(detail="DETAIL", _summary="Done."))
    boss = ScriptedModel(
        [call("delegate_read", input={"n": 1}, sources=["a"]), call("delegate_read", input={"n": 2}, sources=["a"])],
        read_first,
        answer(),
    )
    result = await office(boss, worker).run("plan", {"secret": "GOAL"})
    assert (result.status, result.usage.model_calls, result.report.usage) == ("succeeded", 7, result.usage)
    assert ["DETAIL" in repr(talk.turns) for talk in boss.requests] == [False, False, True]
    assert "RAW" not in said(boss)
    assert [text in said(worker) for text in ("RAW-A", "RAW-B", "GOAL", "BOSS-ONLY")] == [True, False, False, False]


@pytest.mark.parametrize("narrower", [{"held": ["b"]}, {"plan": {"forbidden_tools": ["read_file"]}}])
async def test_a_worker_has_no_more_rights_than_its_coordinator(narrower):
    worker = ScriptedModel(call("read_file", path="a.md"), answer())
    await office(ScriptedModel(call("delegate_read", input={}), answer()), worker, **narrower).run("plan")
    assert (len(worker.requests), "RAW-A" in said(worker)) == (2, False)


async def test_workers_spend_their_coordinators_budget():
    boss = ScriptedModel([call("delegate_read", input={"n": n}) for n in range(9)], answer())
    result = await office(boss, ScriptedModel(answer()), plan={"limits": {"model_calls": 4}}).run("plan")
    assert (result.error.code, result.usage.model_calls) == ("budget", 4)


async def test_a_failed_task_is_told_to_the_coordinator_which_can_go_on():
    boss = ScriptedModel([call("delegate_read", input={"n": "x"}), call("delegate_read", input={})], answer())
    assert (await office(boss, ScriptedModel(call("decline", reason="Too hard."))).run("plan")).status == "succeeded"
    assert ["input.n" in said(boss), "failed (declined): Too hard." in said(boss)] == [True, True]


def chain(*links):
    crew = [
        Agent(f"{a}er", run=lambda task, b=b: task.delegate(b), effect="read", handles=[a], delegates=[b])
        for a, b in links
    ]
    last = [Agent("ender", run=lambda task: {"end": 1}, handles=["end"])]
    return Team(crew + last, [Contract(name) for name in [*(a for a, _ in links), "end"]])


async def test_delegation_goes_two_levels_deep_and_never_to_an_ancestor():
    assert (await chain(("a", "b"), ("b", "end")).run("a")).output == {"end": 1}
    assert (await chain(("a", "b"), ("b", "c"), ("c", "end")).run("a")).error.code == "depth_limit"
    error = (await chain(("a", "b"), ("b", "a")).run("a")).error
    assert (error.code, error.message.partition(": ")[2]) == ("cycle", "a → (delegates) → b → (delegates) → a")


def test_a_coordinator_has_no_working_tools():
    with pytest.raises(TeamError, match="no working tools"):
        solo(tools=["search"], agent={"delegates": ["job"]})


def test_a_coordinator_killed_at_any_commit_gives_each_task_out_once():
    witness = Witness()

    def make():
        worker = ScriptedModel(call("pay"), answer())
        boss = ScriptedModel([call("delegate_read", input={"n": n}) for n in (1, 2)], answer())
        return office(
            boss,
            worker,
            held=(),
            tools=[tool(lambda: witness.add("pay"), name="pay", reconcile=lambda args: bool(witness.lines) or None)],
        )

    for result in every_crash(make, "plan"):
        assert (result.status, witness.take(), result.report.usage.tool_calls) == ("succeeded", ["pay"], 3)


async def test_a_reviewing_agent_sends_work_back_a_bounded_number_of_times():
    def editor(task):
        return {"accepted": task.input["output"]["n"] >= task.input["input"]["least"], "reason": "More!"}

    writer = ScriptedModel(answer(n=1), answer(n=2), answer(n=3))
    crew = [Agent("writer", model=writer, handles=["job"]), Agent("editor", run=editor, effect="read")]
    team = Team(crew, [Contract("job", objective="Write.", accept="editor")])
    assert (await team.run("job", {"least": 2})).output == {"n": 2}
    assert "accepted by editor: More!" in said(writer)
    result = await team.run("job", {"least": 9})
    assert (result.error.code, result.usage.model_calls) == ("check_failed", 3)


async def test_a_person_can_accept_send_back_or_replace_an_output():
    team = solo(answer(n=500), answer(n=400), accept={"by": "person", "when": "output.n > input.above"})
    assert (await team.run("job", {"above": 900})).status == "succeeded"
    [first] = (await team.run("job", {"above": 100})).reviews
    [second] = (await team.reject(first.id, "Less.")).reviews
    result = await team.approve(second.id)
    assert (second.args, "Less." in heard(team), result.output, result.basis) == (
        {"n": 400},
        True,
        {"n": 400},
        "verified",
    )
    result = await team.approve((await team.run("job", {"above": 100})).reviews[0].id, output={"n": 1})
    assert (result.output, result.basis) == ({"n": 1}, "person")


@pytest.mark.parametrize("agent", [{"escalates": True}, {"run": lambda task: task.escalate("Help.")}])
async def test_any_agent_can_hand_its_task_to_a_person(agent):
    team = solo(call("escalate", reason="Help."), agent=agent, recovery={"retries": 3})
    [review] = (await team.run("job")).reviews
    assert (review.kind, "Help." in review.question) == ("escalation", True)
    assert (await team.approve(review.id, output={"n": 1})).basis == "person"


def rival(name, output, source=None):
    async def body(task):
        if source:
            await task.call("read_file", path=f"{source}.md")
        return output

    return Agent(name, run=body, effect="read", handles=["job"], tools=["read_file"], sources=[source] * bool(source))


def contest(*rivals, judge=None, **rules):
    arbitration = {"agents": [each.name for each in rivals], **rules, **({"arbiter": "judge"} if judge else {})}
    crew = [*rivals, *([Agent("judge", model=judge)] if judge else [])]
    return Team(
        crew,
        [Contract("job", objective="Count.", checks=["output.n > 0"], arbitration=arbitration)],
        sources={"a": "a.md", "b": "b.md"},
    )


@pytest.mark.parametrize(
    ("rivals", "rules", "winner", "reason"),
    [
        ([("x", {"n": 1}), ("y", {"n": 1.0})], {}, "x", "x, y agree"),
        (
            [("x", {"n": 1}, "a"), ("y", {"n": 2}, "b")],
            {"sources": ["a"]},
            "x",
            "y used a source that is not allowed: b",
        ),
        ([("x", {"n": 0}, "b"), ("y", {"n": 2}, "a")], {}, "y", "x failed: output.n > 0 is false"),
        ([("x", {"n": 1}, "a"), ("y", {"n": 2}, "b")], {}, "y", "x had older data"),
        (
            [("x", {"n": 1, "on": "2026-05"}), ("y", {"n": 2, "on": "2026-04"})],
            {"freshness": "output.on"},
            "x",
            "y had older data",
        ),
        (
            [("x", {"n": 1}), ("y", {"n": 2})],
            {"judge": ScriptedModel(answer(agent="z", reason=""), answer(agent="y", reason="Even."))},
            "y",
            "chose y: Even.",
        ),
    ],
)
async def test_a_ruling_follows_the_rules_and_records_its_reasons(rivals, rules, winner, reason):
    team = contest(*(rival(*each) for each in rivals), **rules)
    result = await team.run("job")
    [ruling] = [record.value for record in await team.records(result.run_id) if record.kind == "ruling"]
    assert (result.output, result.basis, ruling["winner"]) == (
        {name: output for name, output, *_ in rivals}[winner],
        "verified",
        winner,
    )
    assert reason in ruling["reasons"][-1]


async def test_with_no_rule_and_no_arbiter_a_person_rules_and_with_no_survivor_it_fails():
    team = contest(rival("x", {"n": 1}), rival("y", {"n": 2}))
    for output, basis in (({"n": 2}, "verified"), ({"n": 3}, "person")):
        assert (await team.approve((await team.run("job")).reviews[0].id, output=output)).basis == basis
    assert (await contest(rival("x", {"n": 0}), rival("y", {"n": -1})).run("job")).error.code == "check_failed"


async def test_rivals_get_no_effects():
    paid = []
    pay = tool(lambda: paid.append(1), name="pay")
    crew = [Agent(name, model=ScriptedModel(call("pay"), answer(n=1)), handles=["job"], tools=[pay]) for name in "xy"]
    assert ((await contest(*crew).run("job")).status, paid) == ("succeeded", [])


def reading(body, **steps):
    crew = [
        Agent("reader", run=body, effect="read", handles=["read"]),
        Agent("payer", run=lambda task: {}, handles=["pay"]),
    ]
    return Team(crew, [Contract("read"), Contract("pay")], [Workflow("w", steps=steps, parallel=3)])


async def test_identical_tasks_without_effects_are_done_once_until_something_happens():
    def count(task):
        ran.append(task.input["n"])
        return Answer({"nth": len(ran)})

    ran, each = [], "[1, 1, 2, 1, 1, 2, 1].map(n, {'n': n})"
    steps = {
        "before": Step("read", for_each=each),
        "pay": Step("pay", needs=["before"]),
        "after": Step("read", input={"n": 1}, needs=["pay"]),
    }
    assert ((await reading(count, **steps).run("w")).output, sorted(ran)) == ({"nth": 3}, [1, 1, 2])


async def test_when_the_first_of_identical_tasks_fails_the_next_tries_for_itself():
    async def flaky(task):
        await asyncio.sleep(0.01)
        ran.append(1)
        if len(ran) == 1:
            raise NotDone("once")
        return {"ok": 1}

    ran = []
    result = await reading(flaky, all=Step("read", for_each="[{}, {}, {}]", optional=True)).run("w")
    assert (result.output, len(ran)) == ([None, {"ok": 1}, {"ok": 1}], 2)


def leading(worker, work, **lead):
    boss = Agent("boss", run=lambda task: task.delegate("work"), effect="read", handles=["lead"], delegates=["work"])
    return Team([boss, worker], [Contract("lead", **lead), work])


@pytest.mark.parametrize("limit", [{"tools": ["write_file:out/a"]}, {"forbidden_tools": ["write_file:out/b"]}])
async def test_a_coordinators_path_scopes_bind_its_workers(limit, tmp_path):
    model = ScriptedModel([call("write_file", path=f"out/{name}", content="") for name in "ab"], answer())
    worker = Agent("worker", model=model, handles=["work"], tools=["write_file:out/"])
    await leading(worker, Contract("work", objective="Write."), **limit).run("lead")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a"]


async def test_a_result_that_rests_on_a_default_answer_is_marked():
    worker = Agent("worker", run=lambda task: {}, effect="read", handles=["work"])
    result = await leading(worker, Contract("work", checks=["false"], recovery={"default": {"n": 0}})).run("lead")
    assert (result.output, result.basis) == ({"n": 0}, "degraded")


async def test_a_rival_cannot_win_on_a_preloaded_source_that_is_not_allowed(write):
    write({"rumours.txt": "999", "prices.txt": "1"})
    rivals = [
        Agent(name, model=ScriptedModel(answer(by=name, date=date)), handles=["price"], sources=[name], preload=[name])
        for name, date in (("rumours", 2), ("prices", 1))
    ]
    rules = {"agents": ["rumours", "prices"], "sources": ["prices"], "freshness": "output.date"}
    team = Team(rivals, [Contract("price", objective="Price.", arbitration=rules)], sources={each.name: f"{each.name}.txt" for each in rivals})  # fmt: skip
    assert (await team.run("price")).output["by"] == "prices"


@pytest.mark.parametrize(("total", "status"), [(7, "succeeded"), (8, "failed")])
async def test_a_coordinators_answer_can_be_held_to_its_workers_whole_output(total, status):
    boss = ScriptedModel(call("delegate_read", input={}), answer(total=total))
    plan = {"checks": ["output.total == results.delegate_read.output.total"]}
    assert (await office(boss, ScriptedModel(answer(total=7)), plan=plan).run("plan")).status == status
