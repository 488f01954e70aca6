"""An approval is bound to one call, and counts once."""

import asyncio

import pytest
from support import heard, solo

from catherd import InputError, Result, UsageError, tool
from catherd.testing import answer, call


def pay(amount, order="A1"):
    return call("refund", order=order, amount=amount)


def desk(*script, approval="args.amount > 100", expires=None, **contract):
    @tool(approval=approval, **({"approval_expires": expires} if expires else {}))
    def refund(order: str, amount: float) -> str:
        paid.append((order, amount))
        return "receipt"

    paid = []
    team = solo(*script, answer(), tools=[refund], **contract)
    team.paid = paid
    return team


@pytest.mark.parametrize(
    ("approval", "amount", "asks"),
    [
        ("args.amount > 100", 100, False),
        ("args.amount > 100", 100.5, True),
        (True, 1, True),
        ("args.order > 1", 1, True),
        ("args.amount", 0, True),
    ],
)
async def test_a_condition_asks_unless_it_is_plainly_false(approval, amount, asks):
    team = desk(pay(amount), approval=approval)
    assert ((await team.run("job")).status == "waiting", not team.paid) == (asks, asks)


@pytest.mark.parametrize("amount", ["NaN", "500", float("nan"), float("inf"), [500], None, True])
async def test_an_amount_that_is_not_a_number_never_slips_past_the_condition(amount):
    team = desk(pay(amount))
    await team.run("job")
    assert (team.paid, heard(team)[:7]) == ([], "Refused")


async def test_twenty_concurrent_approvals_pay_once_and_a_stale_one_approves_nothing():
    async with desk(pay(500), pay(600)) as team:
        [review] = (await team.run("job")).reviews
        outcomes = await asyncio.gather(*(team.approve(review.id) for _ in range(20)), return_exceptions=True)
        [result] = [each for each in outcomes if isinstance(each, Result)]
        assert sum("already been decided" in str(each) for each in outcomes) == 19
        with pytest.raises(UsageError):
            await team.approve(review.id)
        assert (team.paid, [r.args["amount"] for r in result.reviews]) == ([("A1", 500)], [600])


async def test_a_rejection_reaches_the_model_with_its_reason():
    team = desk(pay(500))
    result = await team.reject((await team.run("job")).reviews[0].id, "too much")
    assert (result.status, team.paid, heard(team)) == ("succeeded", [], "Refused: it was not approved: too much")


async def test_an_edit_is_validated_and_is_itself_the_approval():
    team = desk(pay(500), pay(500), checks=["calls.all(c, c.args.amount == 200)"])
    [review] = (await team.run("job")).reviews
    for bad in ({"amount": "200"}, {"tip": 1}):
        with pytest.raises(InputError, match=r"args\.(amount|tip)"):
            await team.approve(review.id, args=bad)
    assert ((await team.approve(review.id, args={"amount": 200})).status, team.paid) == ("succeeded", [("A1", 200)])
    assert "A person changed the arguments" in team.model.requests[1].turns[-1].text
    assert "Already done" in heard(team)


async def test_an_edit_stays_within_the_contract():
    team = desk(pay(500), grounding={"refund.order": {"one_of": "['A1']"}})
    await team.approve((await team.run("job")).reviews[0].id, args={"order": "B2"})
    assert (team.paid, heard(team)[:7]) == ([], "Refused")


async def test_two_gated_calls_of_one_turn_have_a_review_each():
    team = desk([pay(500, "A"), pay(600, "B")])
    first, second = sorted((await team.run("job")).reviews, key=lambda review: review.args["order"])
    assert (await team.approve(second.id)).reviews == [first]
    assert ((await team.reject(first.id)).status, team.paid) == ("succeeded", [("B", 600)])


async def test_a_review_survives_a_sibling_that_raises():
    team = solo(
        [call("boom"), call("gated")],
        answer(),
        tools=[tool(lambda: 1 / 0, name="boom", effect="read"), tool(lambda: 1, name="gated", approval=True)],
    )
    assert (await team.approve((await team.run("job")).reviews[0].id)).status == "succeeded"


async def test_an_expired_review_is_a_refusal():
    team = desk(pay(500), expires="200ms")
    result = await team.run("job")
    await asyncio.sleep(0.25)
    with pytest.raises(UsageError, match="expired"):
        await team.approve(result.reviews[0].id)
    assert ((await team.resume(result.run_id)).status, team.paid) == ("succeeded", [])
    assert "expired" in heard(team)


@pytest.mark.parametrize("stays_open", [True, False])
async def test_waiting_for_a_person_is_not_work(stays_open):
    team = desk(pay(500), limits={"time": "300ms"})
    if stays_open:
        await team.__aenter__()
    result = await team.run("job")
    await asyncio.sleep(0.4)
    assert (await team.approve(result.reviews[0].id)).status == "succeeded"
    if stays_open:
        await team.__aexit__()


async def test_a_deadline_does_count_the_wait():
    team = desk(pay(500), limits={"deadline": "200ms"})
    result = await team.run("job")
    await asyncio.sleep(0.25)
    assert ((await team.approve(result.reviews[0].id)).error.code, team.paid) == ("deadline", [])


async def test_a_python_agent_can_wait_only_if_it_can_be_replayed():
    def body(task):
        return {"small": task.call("refund", order="A", amount=1), "large": task.call("refund", order="B", amount=500)}

    team = desk(agent={"run": body, "effect": "read"})
    result = await team.approve((await team.run("job")).reviews[0].id)
    assert (result.status, result.usage.tool_calls, team.paid) == ("succeeded", 2, [("A", 1), ("B", 500)])
    assert "effect: read" in (await desk(agent={"run": body}).run("job")).error.message
