"""No effect happens twice, and what a failed run did is undone."""

import asyncio
import threading
import uuid

import pytest
from support import heard, solo

from catherd import Agent, Contract, InputError, NotDone, Step, Team, ToolContext, UsageError, Workflow, tool
from catherd.testing import answer, call

PAY = call("refund", order="A1", amount=50)


def paying(log, then=None, **options):
    def refund(order: str, amount: float, note: str = "") -> str:
        log.append((order, amount))
        return then() if then else "receipt"

    return tool(refund, **options)


def fail():
    raise ConnectionError("reset")


async def test_a_model_that_repeats_the_refund_fifty_times_pays_once():
    paid = []
    same = [PAY, call("refund", amount=50.0, order="A1"), call("refund", order="A1", amount=50, note="")]
    team = solo((same * 17)[:50], answer(), tools=[paying(paid)])
    assert ((await team.run("job")).usage.tool_calls, paid) == (1, [("A1", 50)])
    assert "Already done" in heard(team)
    assert "receipt" in heard(team)
    assert (await solo(PAY, tools=[paying(paid)], limits={"model_calls": 50}).run("job")).error.code == "repetition"
    assert len(paid) == 2


@pytest.mark.parametrize(("options", "times"), [({}, 2), ({"key": "args.order"}, 1), ({"repeat": True}, 3)])
async def test_a_tool_says_what_makes_two_calls_the_same(options, times):
    paid = []
    await solo(PAY, PAY, call("refund", order="A1", amount=60), answer(), tools=[paying(paid, **options)]).run("job")
    assert len(paid) == times


async def test_a_task_retried_after_a_failed_check_pays_once():
    paid, verdicts = [], iter([False, True])
    rules = {"checks": [lambda: next(verdicts)], "limits": {"repairs": 0}, "recovery": {"retries": 1, "backoff": 0}}
    result = await solo(PAY, answer(), tools=[paying(paid)], must_call=["refund"], **rules).run("job")
    assert (result.status, result.usage.model_calls, len(paid)) == ("succeeded", 4, 1)


async def test_a_run_submitted_twice_under_one_key_pays_once():
    paid = []
    async with solo(PAY, answer(), tools=[paying(paid)]) as team:
        results = [*await asyncio.gather(*(team.run("job", key="k") for _ in range(5))), await team.run("job", key="k")]
        assert ({(r.run_id, r.status) for r in results}, len(paid)) == ({(results[0].run_id, "succeeded")}, 1)
        with pytest.raises(UsageError, match="asked for something else"):
            await team.run("job", {"other": 1}, key="k")
        assert (await team.run("job", key="k", user="someone else")).run_id != results[0].run_id


def parallel_payers(refund, count=4):
    async def cashier(task):
        return {"got": await task.call("refund", order="A1", amount=50)}

    steps = {f"s{n}": Step("pay") for n in range(count)}
    return Team(
        [Agent("c", run=cashier, effect="read", handles=["pay"], tools=[refund])],
        [Contract("pay")],
        [Workflow("w", steps=steps)],
    )


async def test_parallel_tasks_that_want_one_effect_share_it_even_through_a_review():
    paid = []
    assert list((await parallel_payers(paying(paid)).run("w")).output.values()) == [{"got": "receipt"}] * 4
    team = parallel_payers(paying(paid, then=fail))
    [review] = (await team.run("w")).reviews
    result = await team.settle(review.id, happened=True, result="late")
    assert (list(result.output.values()), len(paid)) == ([{"got": "late"}] * 4, 2)


@pytest.mark.parametrize(("happened", "told"), [(True, "r-1"), (False, "Failed: ConnectionError: reset")])
async def test_a_tool_that_pays_and_then_raises_is_not_called_again_unasked(happened, told):
    paid = []
    team = solo(PAY, answer(), tools=[paying(paid, then=fail)], recovery={"retries": 3})
    result = await team.run("job")
    [review] = result.reviews
    assert (result.status, review.kind, review.args["amount"]) == ("waiting", "in_doubt", 50)
    assert 'effect="read"' in review.question
    assert (await team.resume(result.run_id)).reviews == [review]
    with pytest.raises(UsageError, match="settle it"):
        await team.approve(review.id)
    assert (await team.settle(review.id, happened=happened, result="r-1")).status == "succeeded"
    assert (heard(team), len(paid)) == (told, 1)


async def test_not_done_leaves_no_doubt_and_the_call_may_be_made_again():
    def once_shy():
        if len(paid) == 1:
            raise NotDone("try later")

    paid = []
    team = solo(PAY, PAY, PAY, answer(), tools=[paying(paid, then=once_shy)])
    assert ((await team.run("job")).status, len(paid)) == ("succeeded", 2)


@pytest.mark.parametrize(
    ("reconcile", "status", "told"),
    [
        (lambda args: "found", "succeeded", "found"),
        (lambda args: None, "succeeded", "Failed"),
        (lambda args: 1 / 0, "waiting", "Do"),
    ],
)
async def test_reconcile_is_asked_before_a_person(reconcile, status, told):
    team = solo(PAY, answer(), tools=[paying([], then=fail, reconcile=reconcile)])
    assert (await team.run("job")).status == status
    assert heard(team).startswith(told)


async def test_nothing_is_retried_while_the_first_call_may_be_alive():
    paid, release = [], threading.Event()
    refund = paying(paid, then=lambda: release.wait(30) and "slow receipt", timeout=0.05, reconcile=lambda args: None)
    async with solo(PAY, PAY, answer(), tools=[refund]) as team:
        [first] = (await team.run("job")).reviews
        [second] = (await team.settle(first.id, happened=False)).reviews
        release.set()
        assert (await team.settle(second.id, happened=False)).status == "succeeded"
    assert len(paid) == 1
    assert "slow receipt" in heard(team)


async def test_an_idempotent_tool_is_repeated_under_one_key():
    @tool(effect="idempotent")
    def put(name: str, context: ToolContext):
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            raise TimeoutError

    keys = []
    team = solo(call("put", name="a"), call("put", name="a"), call("put", name="b"), answer(), tools=[put])
    assert (await team.run("job")).status == "succeeded"
    await team.run("job")
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4


async def test_the_body_of_a_python_agent_is_an_effect():
    def body(task):
        ran.append(1)
        fail()

    ran = []
    team = solo(agent={"run": body}, checks=["output.sent"], recovery={"retries": 2})
    [review] = (await team.run("job")).reviews
    assert "effect: read" in review.question
    assert ((await team.settle(review.id, happened=True, result={"sent": True})).output, ran) == ({"sent": True}, [1])


async def test_a_replayed_agent_that_changes_its_arguments_is_stopped():
    async def fickle(task):
        await task.call("refund", order=str(uuid.uuid4()), amount=1)
        return await task.call("refund", order="B", amount=500)

    paid = []
    team = solo(tools=[paying(paid, approval="args.amount > 100")], agent={"run": fickle, "effect": "read"})
    [review] = (await team.run("job")).reviews
    assert ((await team.approve(review.id)).error.code, len(paid)) == ("diverged", 1)


def saga(log, *, undo=None, last="broken", first=None, contracts=None):
    """Books a, then b and c, and then comes to the step `last`."""

    @tool(undo=undo or (lambda args, result: log.append(f"undo {args['what']} {result}")))
    def book(what: str) -> str:
        log.append(f"book {what}")
        return what.upper()

    @tool
    def shout() -> None:
        log.append("shout")

    async def booker(task):
        return {"booked": [await task.call("book", what=what) for what in task.input["all"]]}

    async def broken(task):
        await task.call("shout")
        task.decline("No.")

    def release(task):
        log.append(f"release {task.input['booked']}")
        return {}

    bodies = {"book": booker, "broken": broken, "ask": lambda task: task.call("gated"), "release": release}
    tools = [book, shout, tool(lambda: {}, name="gated", approval=True)]
    agents = [Agent(f"{name}er", run=body, effect="read", handles=[name], tools=tools) for name, body in bodies.items()]
    steps = {
        "one": Step("book", input={"all": ["a"]}, **(first or {})),
        "two": Step("book", input={"all": ["b", "c"]}, needs=["one"]),
        "three": Step(last, needs=["two"]),
    }
    return Team(
        agents, [Contract(name, **(contracts or {}).get(name, {})) for name in bodies], [Workflow("w", steps=steps)]
    )


BOOKED = ["book a", "book b", "book c"]
UNDONE = ["undo c C", "undo b B", "undo a A"]


async def test_a_failed_run_is_undone_in_reverse_and_lists_what_still_stands():
    result = await saga(log := []).run("w")
    assert log == [*BOOKED, "shout", *UNDONE]
    assert (result.status, [(e["tool"], e["state"]) for e in result.effects]) == ("failed", [("shout", "done")])


async def test_a_cancelled_run_is_undone_and_its_approvals_are_void():
    team = saga(log := [], last="ask")
    waiting = await team.run("w")
    assert ((await team.cancel(waiting.run_id)).status, log, await team.reviews()) == ("cancelled", BOOKED + UNDONE, [])
    with pytest.raises(UsageError, match="withdrawn"):
        await team.approve(waiting.reviews[0].id)
    assert ((await team.cancel(waiting.run_id)).status, len(log)) == ("cancelled", 6)


async def test_a_compensating_task_stands_in_for_the_undos_of_its_step():
    await saga(log := [], first={"undo": {"contract": "release"}}).run("w")
    assert log[4:] == ["undo c C", "undo b B", "release ['A']"]


@pytest.mark.parametrize("happened", [True, False])
async def test_an_undo_that_fails_asks_a_person(happened):
    def undo(args, result):
        log.append(f"undo {args['what']}")
        if args["what"] == "b":
            fail()

    team = saga(log := [], undo=undo)
    [review] = (await team.run("w")).reviews
    assert (review.kind, log[4:]) == ("in_doubt", ["undo c", "undo b"])
    result = await team.settle(review.id, happened=happened)
    assert (result.status, log[4:]) == ("failed", ["undo c", "undo b", "undo a"])
    assert [e["args"] for e in result.effects if e["tool"] == "book"] == ([] if happened else [{"what": "b"}])


async def test_a_compensating_task_that_fails_asks_a_person():
    team = saga([], first={"undo": {"contract": "release"}}, contracts={"release": {"checks": ["false"]}})
    [review] = (await team.run("w")).reviews
    assert "Undoing step w/one" in review.question
    assert {"what": "a"} in [e["args"] for e in (await team.settle(review.id, happened=False)).effects]


async def test_a_task_that_falls_back_on_its_default_undoes_only_its_own_effects():
    rules = {"book": {"checks": ["size(output.booked) == 1"], "recovery": {"default": {"booked": []}}}}
    result = await saga(log := [], last="ask", contracts=rules).run("w")
    assert (result.status, log) == ("waiting", [*BOOKED, "undo c C", "undo b B"])


async def test_a_cancel_lets_the_effect_in_flight_finish_and_then_undoes_it():
    log, started = [], asyncio.Event()

    @tool(undo=lambda args, result: log.append(f"undo {result}"))
    async def slow():
        started.set()
        await asyncio.sleep(0.1)
        return "paid"

    async with solo(call("slow"), PAY, answer(), tools=[slow, paying(log)]) as team:
        running = asyncio.create_task(team.run("job"))
        await started.wait()
        [run] = await team.runs()
        assert (await team.cancel(run.run_id)).status == (await running).status == "cancelled"
    assert log == ["undo paid"]


async def test_a_cancel_does_not_make_a_doubt_go_away():
    log = []
    team = solo(PAY, answer(), tools=[paying(log, then=fail, undo=lambda args, result: log.append("undo"))])
    waiting = await team.run("job")
    assert [review.id for review in (await team.cancel(waiting.run_id)).reviews] == [waiting.reviews[0].id]
    assert ((await team.settle(waiting.reviews[0].id, happened=True)).status, log[1:]) == ("cancelled", ["undo"])


@pytest.mark.parametrize("agent", [{}, {"run": lambda task: {"got": task.call("refund", order="A1", amount=500)}}])
async def test_a_retry_does_not_hide_earlier_effects_from_the_checks(agent):
    amounts = iter([500, 50])
    rules = {
        "checks": ["calls.all(c, c.args.amount <= 100)"],
        "limits": {"repairs": 0},
        "recovery": {"retries": 1, "backoff": 0},
    }
    team = solo(
        lambda talk: call("refund", order="A1", amount=next(amounts)),
        answer(),
        tools=[paying([])],
        agent=agent,
        **rules,
    )
    assert (await team.run("job")).error.code == "check_failed"


async def test_a_step_that_gave_its_default_is_not_compensated_as_well():
    rules = {"book": {"checks": ["size(output.booked) > 1"], "recovery": {"default": {"booked": []}}}}
    await saga(log := [], first={"undo": {"contract": "release"}}, contracts=rules).run("w")
    assert [line for line in log if line[:4] in ("undo", "rele")] == ["undo a A", "undo c C", "undo b B"]


def two_steps(first, second, tools, needs=("a",), **contract):
    crew = [
        Agent(f"{n}er", run=body, effect="read", handles=[n], tools=tools) for n, body in (("a", first), ("b", second))
    ]
    flow = Workflow("w", steps={"a": Step("a"), "b": Step("b", needs=needs, optional=True)})
    return Team(crew, [Contract("a", **contract), Contract("b")], [flow])


async def fail_after_paying(task):
    await task.call("refund", order="A1", amount=500)
    task.decline("No.")


async def pay_500(task):
    return {"got": await task.call("refund", order="A1", amount=500)}


@pytest.mark.parametrize("effect", ["once", "idempotent"])
async def test_a_failing_step_does_not_undo_an_effect_that_another_counts_on(effect):
    undone = []
    refund = paying([], effect=effect, undo=lambda args, result: undone.append(1))
    result = await two_steps(pay_500, fail_after_paying, [refund]).run("w")
    assert (result.basis, undone, [each["tool"] for each in result.effects]) == ("degraded", [], ["refund"])


async def test_a_call_that_meets_an_undo_in_flight_waits_and_needs_its_own_approval():
    async def undo(args, result):
        undoing.set()
        await asyncio.sleep(0.1)

    async def late(task):
        await undoing.wait()
        return await pay_500(task)

    paid, undoing = [], asyncio.Event()
    async with two_steps(late, fail_after_paying, [paying(paid, approval=True, undo=undo)], needs=()) as team:
        run_id = await team.submit("w")
        running = asyncio.create_task(team.resume(run_id))
        while not (reviews := await team.reviews()):
            await asyncio.sleep(0.01)
        [second] = (await team.approve(reviews[0].id)).reviews
        assert (len(paid), (await running).status) == (1, "waiting")
        assert ((await team.approve(second.id)).status, len(paid)) == ("succeeded", 2)


async def test_an_empty_answer_from_reconcile_is_no_proof():
    assert (
        await solo(PAY, answer(), tools=[paying([], then=fail, reconcile=lambda args: [])]).run("job")
    ).status == "waiting"


async def test_a_doubt_is_settled_before_a_person_takes_the_task_over():
    async def slow():
        await asyncio.sleep(0.1)
        fail()

    async def body(task):
        return {"got": await task.call("slow")}

    team = two_steps(body, body, [slow], limits={"time": 0.05}, recovery={"escalate": True})
    [doubt] = (await team.run("w")).reviews
    [escalation] = (await team.settle(doubt.id, happened=True, result="r")).reviews
    assert (await team.approve(escalation.id, output={})).output == {"got": "r"}


async def test_a_python_agent_that_is_settled_needs_an_output_that_fits():
    team = solo(agent={"run": lambda task: fail()}, output={"required": ["sent"]})
    [review] = (await team.run("job")).reviews
    with pytest.raises(InputError, match=r"result\.sent"):
        await team.settle(review.id, happened=True)
    team = solo(agent={"run": lambda task: fail()})
    assert (await team.settle((await team.run("job")).reviews[0].id, happened=True)).status == "succeeded"


async def test_a_python_agent_is_let_finish_when_a_sibling_fails():
    async def mail(task):
        started.set()
        await asyncio.sleep(0.1)
        return {}

    async def broken(task):
        await started.wait()
        task.decline("No.")

    started = asyncio.Event()
    crew = [Agent("m", run=mail, handles=["mail"]), Agent("b", run=broken, effect="read", handles=["broken"])]
    result = await Team(
        crew, [Contract("mail"), Contract("broken")], [Workflow("w", steps={"m": Step("mail"), "b": Step("broken")})]
    ).run("w")
    assert (result.status, result.effects) == ("failed", [{"agent": "m", "task": "w/m", "state": "done"}])
