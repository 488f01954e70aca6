"""Every run ends: limits hold over the whole tree, and recovery is bounded."""

import asyncio
import time

import pytest
from support import heard, solo

from catherd import Agent, Contract, InputError, ModelError, Reply, Step, Team, UsageError, Workflow, tool
from catherd.spec.models import Price
from catherd.testing import ScriptedModel, answer, call

PING = tool(lambda n: n, name="ping", effect="read")


class Greedy:
    """Never answers, and writes as much as it is allowed, up to 150 tokens."""

    name, price = "greedy", Price(input=1000, output=2000)

    async def complete(self, request):
        await asyncio.sleep(0.002)
        talk = request.conversation
        written = min(request.max_tokens or 150, 150)
        return Reply(calls=[call("ping", n=len(talk.turns))], input_tokens=talk.estimate(), output_tokens=written)


def fan(model, limits, count=8, **team):
    steps = {f"s{n}": Step("job", input={"n": n}, optional=True) for n in range(count)}
    agents = [Agent("worker", model=model, handles=["job"], tools=[PING])]
    return Team(agents, [Contract("job", objective="Work.")], [Workflow("w", steps=steps, limits=limits)], **team)


@pytest.mark.parametrize(
    ("limits", "used", "least"),
    [
        ({"tokens": 3000}, lambda u: u.input_tokens + u.output_tokens, 2000),
        ({"model_calls": 10}, lambda u: u.model_calls, 10),
        ({"tool_calls": 5}, lambda u: u.tool_calls, 5),
        ({"cost": 4.0}, lambda u: u.cost, 3),
    ],
)
async def test_eight_parallel_branches_stay_within_a_shared_limit(limits, used, least):
    result = await fan(Greedy(), limits).run("w")
    assert least <= used(result.usage) <= next(iter(limits.values()))


async def test_the_number_of_tasks_is_limited():
    model = ScriptedModel(answer())
    await fan(model, {"tasks": 3}).run("w")
    assert len(model.requests) == 3


async def test_a_limit_on_money_needs_a_price():
    with pytest.raises(UsageError, match="no known price"):
        await fan(ScriptedModel(answer()), {"cost": 1}).run("w")


@pytest.mark.parametrize("scope", ["session", "user"])
async def test_runs_share_the_allowance_of_their_session_or_user(scope):
    team = solo(answer(), team={"limits": {scope: {"model_calls": 2}}})
    statuses = [(await team.run("job", **{scope: who})).status for who in "aaab"]
    assert statuses == ["succeeded", "succeeded", "failed", "succeeded"]


async def test_an_allowance_can_start_afresh_in_each_period():
    team = solo(answer(), team={"limits": {"user": {"model_calls": 1, "per": "100ms"}}})
    await team.run("job")
    await asyncio.sleep(0.11)
    assert (await team.run("job")).status == "succeeded"


@pytest.mark.parametrize("name", ["ping", "worker"])
@pytest.mark.parametrize(("scope", "calls"), [("task", [2, 2]), ("run", [2, 2]), ("session", [2, 0])])
async def test_quotas_for_a_tool_or_an_agent(name, scope, calls):
    quota = {"calls": {name: 2}}
    where = {"limits": quota} if scope == "task" else {"team": {"limits": {scope: quota}}}
    team = solo([call("ping", n=n) for n in range(3)], answer(), tools=[PING], **where)
    assert [(await team.run("job", session="s")).usage.tool_calls for _ in calls] == calls
    assert f"limit on calls of {name}" in heard(team)


async def test_the_time_of_a_workflow_is_that_of_its_longest_chain():
    async def nap(task):
        await asyncio.sleep(0.2)
        return {}

    def team(chained):
        steps = {f"s{n}": Step("nap", input={"n": n}, needs=[f"s{n - 1}"] * (chained and n > 0)) for n in range(8)}
        return Team(
            [Agent("a", run=nap, effect="read", handles=["nap"])],
            [Contract("nap")],
            [Workflow("w", steps=steps, limits={"time": 1})],
        )

    assert (await team(chained=False).run("w")).status == "succeeded"
    assert (await team(chained=True).run("w")).error.code == "time_limit"


def with_fallback(model, **recovery):
    agents = [
        Agent("spare", run=lambda task: {"by": "spare"}, effect="read"),
        Agent("first", model=model, handles=["job"]),
    ]
    return Team(agents, [Contract("job", objective="Work.", recovery={"fallback": "spare", **recovery})])


async def test_retries_back_off_and_then_the_fallback_takes_over():
    times = []
    model = ScriptedModel(lambda talk: times.append(time.time()) or ModelError("down"))
    result = await with_fallback(model, retries=2, backoff="40ms").run("job")
    assert (result.output, result.basis, result.report.agent) == ({"by": "spare"}, "verified", "spare")
    assert [
        later - earlier >= least for earlier, later, least in zip(times, times[1:], (0.04, 0.08), strict=False)
    ] == [True, True]


async def test_an_agent_that_keeps_failing_is_rested():
    model = ScriptedModel(ModelError("down"))
    async with with_fallback(model) as team:
        assert {(await team.run("job")).status for _ in range(20)} == {"succeeded"}
    assert len(model.requests) == 5


async def test_a_default_answer_is_marked_and_announced():
    team = solo("?", recovery={"default": {"sorry": True}})
    result = await team.run("job")
    assert (result.status, result.output, result.basis) == ("succeeded", {"sorry": True}, "degraded")
    assert [r.value["topic"] for r in await team.records(result.run_id) if r.kind == "event"] == ["catherd.degraded"]


async def test_an_escalation_takes_a_persons_output_within_the_schema():
    team = solo("?", output={"required": ["n"], "properties": {"n": {"type": "integer"}}}, recovery={"escalate": True})
    [review] = (await team.run("job")).reviews
    with pytest.raises(InputError, match=r"output\.n"):
        await team.approve(review.id, output={"n": "x"})
    result = await team.approve(review.id, output={"n": 1})
    assert (review.kind, result.output, result.basis, result.usage.model_calls) == ("escalation", {"n": 1}, "person", 3)
    assert (await team.reject((await team.run("job")).reviews[0].id)).error.code == "no_answer"
