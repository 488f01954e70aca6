"""Agents that act on each other's events."""

import asyncio
import os
import random
from collections import defaultdict

import pytest
from support import Witness

from catherd import Agent, CallError, Contract, InputError, NotDone, Step, Team, Workflow, tool
from catherd.testing import ScriptedModel, answer, call, survive

MESSAGES = int(os.environ.get("EVENT_MESSAGES", "300"))
NUMBER = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}


def agents(*workflows, team=None, **declared):
    """Each keyword is a contract, with the body of its agent and then its own keys."""
    crew = [
        Agent(f"{name}er", run=body, effect="read", handles=[name], emits=["*"]) for name, (body, _) in declared.items()
    ]
    return Team(crew, [Contract(name, **keys) for name, (_, keys) in declared.items()], workflows, **(team or {}))


def emitting(topic, change=lambda payload: payload, **options):
    async def body(task):
        await task.emit(topic, change(task.input), **options)
        return {}

    return body


def noting(log, name):
    async def body(task):
        await asyncio.sleep(0.01)
        log.append((name, task.input))
        return {}

    return body


async def test_the_run_covers_all_that_its_events_cause():
    log = []
    team = agents(
        start=(emitting("order.placed"), {}),
        bill=(emitting("order.billed"), {"on": ["order.placed"]}),
        audit=(noting(log, "audit"), {"on": ["order.*"]}),
        ship=(noting(log, "ship"), {"on": ["*.billed"]}),
    )
    assert (await team.run("start", {"n": 1})).status == "succeeded"
    assert sorted(name for name, _ in log) == ["audit", "audit", "ship"]
    assert await team.dead_letters() == []


async def test_a_model_gets_a_tool_for_its_topics_and_a_bad_payload_is_refused_with_its_path():
    script = call("emit", topic="b", payload={"n": 1}), call("emit", topic="a", payload={"n": "x"})
    model, log = ScriptedModel(*script, *[call("emit", topic="a", payload={"n": 1})] * 2, answer()), []
    crew = [
        Agent("m", model=model, handles=["job"], emits=["a", "b"]),
        Agent("s", run=noting(log, "s"), handles=["sub"]),
    ]
    contracts = [Contract("job", objective="Work.", emits=["a"]), Contract("sub", on=["a"], input=NUMBER)]
    assert ((await Team(crew, contracts).run("job")).status, log) == ("succeeded", [("s", {"n": 1})])
    told = [turn.text for turn in model.requests[-1].turns[2::2]]
    assert ["args.topic" in told[0], "payload.n" in told[1]] == [True, True]


async def test_an_agent_emits_only_its_own_topics_and_none_of_the_harness():
    async def body(task):
        for topic in ("other", "catherd.degraded"):
            with pytest.raises(CallError):
                await task.emit(topic)
        return {}

    team = Team([Agent("a", run=body, handles=["job"], emits=["mine.*", "catherd.*"])], [Contract("job")])
    assert (await team.run("job")).status == "succeeded"


async def test_a_contract_can_require_an_event_under_a_condition():
    rule = {"must_emit": {"escalated": "input.n > 100"}}
    quiet = agents(job=(lambda task: {}, rule))
    assert (await quiet.run("job", {"n": 1})).status == "succeeded"
    assert "emit escalated first" in (await quiet.run("job", {"n": 101})).error.message
    assert (await agents(job=(emitting("escalated"), rule)).run("job", {"n": 101})).status == "succeeded"


@pytest.mark.parametrize(
    ("change", "code", "tasks"),
    [(lambda payload: payload, "cycle", 2), (lambda payload: {"n": payload["n"] + 1}, "hop_limit", 11)],
)
async def test_a_ping_pong_fails_and_shows_its_cycle(change, code, tasks):
    team = agents(
        ping=(emitting("pinged", change), {"on": ["ponged"]}), pong=(emitting("ponged", change), {"on": ["pinged"]})
    )
    result = await team.run("ping", {"n": 0})
    assert (result.error.code, len((await team.trace(result.run_id)).tasks) - 1) == (code, tasks)
    assert "ping → (pinged) → pong → (ponged) → ping" in result.error.message


async def test_one_key_is_in_order_while_other_keys_run_together():
    async def burst(task):
        for n in range(4):
            for key in "ab":
                await task.emit("t", {"key": key, "n": n}, key=key)
        return {}

    async def take(task):
        await barrier.wait()
        log[task.input["key"]].append(task.input["n"])
        return {}

    barrier, log = asyncio.Barrier(2), defaultdict(list)
    assert (await agents(burst=(burst, {}), take=(take, {"on": ["t"]})).run("burst")).status == "succeeded"
    assert log == {"a": [0, 1, 2, 3], "b": [0, 1, 2, 3]}


async def test_events_from_outside_are_ordered_across_runs_and_deduplicated():
    async def take(task):
        await asyncio.sleep(random.random() / 200)
        log.append(task.input["n"])
        return task.input

    log = []
    async with agents(take=(take, {"on": ["t"], "input": NUMBER})) as team:
        for n in [0, 1, 1, 2, 0, 3]:
            await team.publish("t", {"n": n}, id=f"e{n}", key="k", wait=False)
        # Nobody works on the earlier ones, so the last has to bring them along.
        result = await team.publish("t", {"n": 4}, key="k")
        assert (result.output["outputs"], log) == ({"take": {"n": 4}}, [0, 1, 2, 3, 4])
        with pytest.raises(InputError, match=r"payload\.n: is required \(for take\)"):
            await team.publish("t", {})


def test_many_messages_with_duplicates_and_crashes_are_each_handled_once_and_in_order():
    witness, chance = Witness(), random.Random(4)
    sent = [n for first in range(MESSAGES) for n in [first, *[chance.randrange(first + 1)] * (first % 10 == 0)]]

    async def source(task):
        for n in sent:
            await task.emit("t", {"n": n}, key=n % 100, id=str(n))
        return {}

    def make():
        crew = [
            Agent("source", run=source, effect="read", handles=["send"], emits=["t"]),
            Agent("sink", run=lambda task: witness.add(task.input["n"]) or {}, handles=["take"]),
        ]
        return Team(crew, [Contract("send"), Contract("take", on=["t"])])

    async def decide(team, review):
        n = (await team.trace(review.run_id)).tasks[review.task].input["n"]
        return await team.settle(review.id, happened=str(n) in witness.lines, result={})

    result, deaths = survive(make, "send", kills=[chance.randrange(2 * MESSAGES) for _ in range(6)], decide=decide)
    assert (result.status, deaths) == ("succeeded", 6)
    assert sorted(map(int, witness.lines), key=lambda n: n % 100) == sorted(range(MESSAGES), key=lambda n: n % 100)


def awaiting(timeout, **steps):
    paid = Step(wait={"topic": "paid.*", "key": "${{ input.order }}", "timeout": timeout}, needs=list(steps))
    return Workflow("w", steps={**steps, "paid": paid})


async def test_a_step_waits_for_its_own_event_with_no_process_alive():
    waiting = await agents(awaiting("7d")).run("w", {"order": 17})
    assert (waiting.status, waiting.reviews) == ("waiting", [])
    team = agents(awaiting("7d"))
    await team.publish("paid.card", {"amount": 1}, key="18")
    assert (await team.result(waiting.run_id)).status == "waiting"
    assert (await team.publish("paid.card", {"amount": 5}, key="17")).output["woke"] == [waiting.run_id]
    assert (await team.result(waiting.run_id)).output == {"amount": 5}
    # The event for order 18 came early, and is taken from the dead letters.
    assert ((await team.run("w", {"order": 18})).output, await team.dead_letters()) == ({"amount": 1}, [])


async def test_a_step_gets_an_event_that_its_own_run_emitted_before():
    team = agents(awaiting("1s", first=Step("pay")), pay=(emitting("paid.cash", lambda _: {"ok": 1}, key="A"), {}))
    assert ((await team.run("w", {"order": "A"})).output, await team.dead_letters()) == ({"ok": 1}, [])


async def test_a_wait_for_an_event_that_never_comes_fails():
    error = (await agents(awaiting("50ms")).run("w", {"order": "A"})).error
    assert (error.code, error.task, error.message) == (
        "event_timeout",
        "w/paid",
        "no event on paid.* with the key 'A' came within 0.05 s",
    )


async def test_what_was_not_handled_is_a_dead_letter_that_can_be_sent_again():
    def broken(task):
        raise NotDone("down")

    log = []
    others = {"start": (emitting("t", key="k"), {}), "lost": (emitting("nobody"), {})}
    team = agents(**others, take=(broken, {"on": ["t"]}))
    assert [(await team.run(name, {"n": 1})).status for name in ("start", "lost")] == ["failed", "succeeded"]
    failed, unheard = await team.dead_letters()
    assert (failed.message.receiver, failed.message.sender, failed.reason) == (
        "take",
        "starter",
        "its task failed: not_done",
    )
    assert "no contract subscribes" in unheard.reason
    mended = agents(**others, take=(noting(log, "take"), {"on": ["t"]}), extra=(noting(log, "extra"), {"on": ["t"]}))
    assert ((await mended.resend(failed.id)).status, log) == ("succeeded", [("take", {"n": 1})])
    assert await mended.dead_letters() == [unheard]


async def test_a_default_answer_is_an_event_that_a_contract_can_hear():
    log = []
    team = agents(
        job=(lambda task: task.decline("No."), {"recovery": {"default": {}}}),
        page=(noting(log, "page"), {"on": ["catherd.degraded"]}),
        everything=(noting(log, "everything"), {"on": ["*"]}),
    )
    assert (await team.run("job")).basis == "degraded"
    assert [(name, payload["error"]["code"]) for name, payload in log] == [("page", "declined")]


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("is_heard", [False, True])
@pytest.mark.parametrize(("user", "status"), [("own", "succeeded"), ("bank", "succeeded"), ("other", "waiting")])
async def test_a_step_hears_only_its_own_user_and_those_that_it_names(user, status, is_heard, is_early):
    step = Step(wait={"topic": "paid", "key": "A1", "timeout": "1d", "users": ["bank"]})
    team = agents(Workflow("flow", steps={"wait": step}), audit=(noting([], "audit"), {"on": ["paid"] * is_heard}))
    if is_early:
        await team.publish("paid", key="A1", user=user)
    run_id = (await team.run("flow", user="own")).run_id
    if not is_early:
        await team.publish("paid", key="A1", user=user)
    assert (await team.result(run_id)).status == status


async def test_resends_repeat_no_effect_that_stands_and_bring_back_what_was_undone():
    done, is_mended, reserved = [], [], asyncio.Event()
    charge = tool(lambda: done.append("charge"), name="charge")
    reserve = tool(lambda: done.append("reserve"), name="reserve", undo=lambda args, result: done.append("undo"))

    async def pay(task):
        await reserved.wait()
        await asyncio.sleep(0.05)
        return {"said": await task.call(charge)}

    async def stock(task):
        await task.call(reserve)
        return reserved.set() or {}

    crew = [
        Agent("a", run=pay, effect="read", handles=["pay"], tools=[charge]),
        Agent("b", run=stock, effect="read", handles=["stock"], tools=[reserve]),
    ]
    team = Team(crew, [Contract("pay", on=["x"], checks=[lambda output: bool(is_mended)]), Contract("stock", on=["x"])])
    await team.publish("x")
    letters = {letter.message.receiver: letter.id for letter in await team.dead_letters()}
    assert [(await team.resend(letters[name])).status for name in ("pay", "stock")] == ["failed", "succeeded"]
    is_mended.append(True)
    [again] = await team.dead_letters()
    assert ((await team.resend(again.id)).basis, done) == ("verified", ["reserve", "charge", "undo", "reserve"])
