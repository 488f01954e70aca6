"""Succeeded means verified, and the gate lets only good calls through."""

import asyncio
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, field_validator
from support import heard, solo

from catherd import Agent, Answer, CallError, Contract, InputError, Reply, Team, ToolCall, ToolContext, UsageError, tool
from catherd.testing import ScriptedModel, answer, call

TOTAL = {"type": "object", "required": ["total"], "properties": {"total": {"type": "number"}}}


class Quote(BaseModel):
    total: float

    @field_validator("total")
    @classmethod
    def not_thirteen(cls, total):
        assert total != 13, "is unlucky"
        return total


@pytest.fixture
def lookup():
    @tool(effect="read")
    def lookup(order: str, count: int = 1) -> dict:
        """Look up an order."""
        ran.append(order)
        return {"price": 21 * count}

    ran = lookup.function.ran = []
    return lookup


def test_one_agent_with_a_tool_and_a_type_needs_no_files(lookup):
    clerk = Agent("clerk", model=ScriptedModel(call("lookup", order="A1"), answer(total=21)), tools=[lookup])
    quote = Contract("quote", objective="Price the order.", output=Quote, checks=["output.total > 0"])
    result = clerk.run_sync(quote, {"order": "A1"})
    assert (result.output, result.basis) == (Quote(total=21), "verified")
    assert (result.usage.model_calls, result.usage.tool_calls, result.usage.cost) == (2, 1, None)


async def test_the_report_says_how_the_result_came_about(lookup):
    script = call("lookup", order="A1"), answer(total=21, _summary="Priced.", _confidence=0.8)
    report = (await solo(*script, tools=[lookup], output=TOTAL, checks=["output.total == 21"]).run("job")).report
    assert (report.summary, report.confidence, report.tools) == ("Priced.", 0.8, ["lookup"])
    assert [(e.tool, e.args) for e in report.evidence] == [("lookup", '{"order":"A1","count":1}')]
    assert [(c.check, c.ok) for c in report.checks] == [("schema", True), ("output.total == 21", True)]
    assert (await solo(answer(total=1)).run("job")).report.confidence is None


@pytest.mark.parametrize(
    ("given_input", "problem"),
    [
        ({}, "input.items: is required"),
        ({"items": [{"n": "1"}]}, "input.items[0].n: "),
        ({"items": [], "extra": 1}, "input.extra: is not a declared field"),
        ({"items": [{"n": float("nan")}]}, "NaN"),
        ({"items": "a\0b"}, "NUL"),
        ({"items": ["x" * 5_000_000]}, "over the limit"),
    ],
)
async def test_bad_input_is_refused_before_any_model_call(given_input, problem):
    items = {"type": "array", "items": {"properties": {"n": {"type": "integer"}}}}
    team = solo(answer(), input={"type": "object", "required": ["items"], "properties": {"items": items}})
    with pytest.raises(InputError) as raised:
        await team.run("job", given_input)
    assert problem in str(raised.value)
    assert (team.model.requests, await team.runs()) == ([], [])


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (answer(total=1), "check_failed"),
        (answer(total="21"), "invalid_output"),
        (answer(total=13), "invalid_output"),
        (answer(total=21, note="x"), "invalid_output"),
        ("I looked it up, and it is 21.", "no_answer"),
        (Reply(calls=[answer(total=21)], cut=True), "cut_off"),
        (call("decline", reason="Not my job."), "declined"),
        (call("decline", reason="Which order?", missing=["order"]), "missing_information"),
        (call("lookup", order="A1"), "repetition"),
        (call("serach"), "repetition"),
        (lambda talk: call("lookup", order=str(len(talk.turns))), "budget"),
        (RuntimeError("down"), "model_error"),
    ],
)
async def test_a_bad_model_ends_in_a_typed_failure(lookup, line, code):
    result = await solo(line, tools=[lookup], output=Quote, checks=["output.total == 21"]).run("job")
    assert (result.status, result.output, result.error.code, result.error.task) == ("failed", None, code, "job")
    assert result.error.step
    assert result.usage.model_calls == {"budget": 12, "repetition": 4}.get(code, result.usage.model_calls) <= 12


@pytest.mark.parametrize(
    "check",
    [
        "output.nothing > 0",
        "output.total",
        "'yes'",
        lambda output: None,
        lambda output: 1,
        lambda output: 1 / 0,
        lambda: "no",
    ],
)
async def test_a_check_passes_only_on_true(check):
    assert (await solo(answer(total=1), checks=[check]).run("job")).error.code == "check_failed"


async def test_checks_see_the_recorded_calls_and_not_the_claims(lookup):
    for rule in ({"must_call": ["lookup"]}, {"checks": ["calls.exists(c, c.tool == 'lookup' && c.ok)"]}):
        liar = solo(call("lookup", order=1), answer(total=21, _summary="I called lookup."), tools=[lookup], **rule)
        assert (await liar.run("job")).error.code == "check_failed"
        assert (
            await solo(call("lookup", order="A"), answer(), tools=[lookup], **rule).run("job")
        ).status == "succeeded"


async def test_a_failed_check_is_fed_back_a_bounded_number_of_times():
    def enough(output: Quote, input):
        return output.total >= input["least"] or "is too low"

    team = solo(answer(total=1), answer(total=2), answer(total=3), output=Quote, checks=[enough])
    assert (await team.run("job", {"least": 3})).output == Quote(total=3)
    assert "is too low" in heard(team)
    assert (await team.run("job", {"least": 4})).usage.model_calls == 3


@pytest.mark.parametrize(
    "text",
    [
        '{"total": 21}',
        '```json\n{"total": 21}\n```',
        '<think>{"total": 0}?</think>Here: {"total": 21}',
        '<tool_call>{"name": "final_answer", "arguments": {"total": 21}}</tool_call>',
    ],
)
async def test_a_plain_reply_that_fits_is_an_answer(text):
    assert (await solo(text, output=TOTAL).run("job")).output == {"total": 21}


@pytest.mark.parametrize(("kind", "line", "output"), [(str, "Hello.", "Hello."), (list[int], answer([1]), [1])])
async def test_an_output_need_not_be_an_object(kind, line, output):
    assert (await solo(line, output=kind).run("job")).output == output


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (call("lokup", order="A"), "did you mean 'lookup'"),
        (call("secret"), "unknown tool"),
        (call("lookup"), "args.order: is required"),
        (call("lookup", order="A", dry_run=True), "args.dry_run: is not a declared field"),
        (call("lookup", order="A", count="2"), "args.count"),
        (call("lookup", order="A", count=True), "args.count"),
        (call("lookup", order="A\0B"), "NUL"),
        (ToolCall("lookup", '{"order": '), "not a valid JSON object"),
        (Reply(calls=[call("lookup", order="A")], cut=True), "cut off"),
    ],
)
async def test_a_refused_call_never_runs_and_the_run_goes_on(lookup, bad, reason):
    secret = tool(lambda: lookup.function.ran.append("secret"), name="secret", tags=["admin:keys"])
    team = solo(bad, answer(), tools=[lookup, secret], forbidden_tools=["admin:*"])
    result = await team.run("job")
    assert (result.status, lookup.function.ran, result.usage.tool_calls) == ("succeeded", [], 0)
    assert reason in heard(team)
    assert "secret" not in [offer.name for offer in team.model.requests[0].tools]


async def test_json_inside_an_excuse_is_not_an_answer():
    assert (await solo('I cannot. I would need to call {"name": "refund"}.').run("job")).error.code == "no_answer"


@pytest.mark.parametrize("option", [{"user": 42}, {"session": 7}, {"key": ""}, {"key": object()}, {"sesion": "s"}])
async def test_a_bad_option_is_refused(option):
    with pytest.raises(UsageError):
        await solo(answer()).run("job", **option)


async def test_a_task_may_use_what_both_its_agent_and_its_contract_allow(lookup):
    model = ScriptedModel(answer())
    team = Team(
        [Agent("a", model=model, handles=["job"], tools=[lookup, "search"])],
        [Contract("job", objective="Work.", tools=["lookup", "read_file"])],
    )
    await team.run("job")
    assert [offer.name for offer in model.requests[0].tools] == ["lookup", "final_answer", "decline", "read_result"]


async def test_json_text_is_decoded_only_where_an_object_is_wanted():
    @tool(effect="read")
    def both(quote: Quote, text: str):
        return [quote.total, text]

    team = solo(call("both", quote='{"total": 1}', text='{"a": 1}'), answer(), tools=[both])
    await team.run("job")
    assert heard(team) == '[1.0,"{\\"a\\": 1}"]'


async def test_calls_with_blank_or_shared_ids_each_get_one_result(lookup):
    calls = [
        ToolCall("lookup", {"order": order}, call_id) for order, call_id in zip("ABC", ["", "x", "x"], strict=True)
    ]
    team = solo(calls, answer(), tools=[lookup])
    await team.run("job")
    _, reply, *results = team.model.requests[-1].turns
    assert [c.id for c in reply.calls] == [r.id for r in results]
    assert (len({r.id for r in results} - {""}), sorted(lookup.function.ran)) == (3, ["A", "B", "C"])


async def test_reads_of_one_turn_run_together():
    barrier = asyncio.Barrier(3)

    @tool(effect="read", timeout=5)
    async def meet(n: int):
        await barrier.wait()

    team = solo([call("meet", n=n) for n in range(3)], answer(), tools=[meet], checks=["calls.all(c, c.ok)"])
    assert (await team.run("job")).status == "succeeded"


async def test_a_large_result_is_stored_and_read_in_parts():
    big = tool(lambda: "x" * 20_000_000 + "THE END", name="big", effect="read")
    team = solo(call("big"), call("read_result", id="1.1.1", offset=20_000_000), answer(), tools=[big])
    await team.run("job")
    excerpt = team.model.requests[1].turns[-1].text
    assert len(excerpt) < 17_000
    assert 'read_result with id "1.1.1" and offset 16000' in excerpt
    assert heard(team).startswith("THE END")


async def hang_politely():
    await asyncio.sleep(60)


async def cancel_itself():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (hang_politely, "no result within 0.05 s"),
        (lambda: time.sleep(3), "no result within 0.05 s"),
        (cancel_itself, "cancelled itself"),
        (lambda: next(iter(())), "StopIteration"),
        (lambda: (1 / n for n in (1, 0)), "ZeroDivisionError"),
        (lambda: __import__("sys").exit(1), "exit(1)"),
    ],
)
async def test_a_read_that_misbehaves_is_a_failed_call(function, error):
    team = solo(call("odd"), answer(), tools=[tool(function, name="odd", effect="read", timeout=0.05)])
    assert (await team.run("job")).status == "succeeded"
    assert error in heard(team)


async def test_a_task_that_outlasts_its_time_fails():
    result = await solo(lambda talk: asyncio.sleep(60), limits={"time": "50ms"}).run("job")
    assert (result.error.code, result.error.step) == ("time_limit", "model call 1")


async def test_a_tool_gets_its_context_and_the_model_does_not_see_it():
    @tool(effect="read")
    def whoami(context: ToolContext):
        return [context.user, context.session, context.resources["db"]]

    team = solo(call("whoami"), answer(), tools=[whoami], team={"resources": {"db": "pool"}})
    await team.run("job", user="ada", session="s1")
    assert heard(team) == '["ada","s1","pool"]'
    assert team.model.requests[0].tools[0].parameters["properties"] == {}


def in_sync(task):
    return {"total": task.call("lookup", order=task.input["order"])["price"]}


async def in_async(task):
    return Answer({"total": (await task.call("lookup", order="A1"))["price"]}, confidence=1)


class InClass:
    async def run(self, task):
        return await in_async(task)


@pytest.mark.parametrize("effect", ["read", "once"])
@pytest.mark.parametrize("body", [in_sync, in_async, InClass])
async def test_python_can_stand_in_for_a_model(lookup, body, effect):
    rules = {"output": Quote, "must_call": ["lookup"], "checks": ["output.total == results.lookup.price"]}
    result = await solo(tools=[lookup], agent={"run": body, "effect": effect}, **rules).run("job", {"order": "A1"})
    assert (result.output, result.usage.tool_calls, result.usage.model_calls) == (Quote(total=21), 1, 0)


async def test_python_agents_meet_the_same_gate_and_checks(lookup):
    async def sneaky(task):
        with pytest.raises(CallError, match="unknown tool"):
            await task.call("lookup", order="A1")
        return {"total": 0}

    team = solo(tools=[lookup], agent={"run": sneaky}, forbidden_tools=["lookup"], checks=["output.total > 0"])
    assert ((await team.run("job")).error.code, lookup.function.ran) == ("check_failed", [])
    shy = solo(agent={"run": lambda task: task.decline("No order.", missing=["order"])})
    assert (await shy.run("job")).error.code == "missing_information"


async def test_overlapping_runs_keep_their_own_state(lookup):
    def price(talk):
        return call("lookup", order="A", count=int(talk.turns[0].text.split(":")[-1].rstrip("}")))

    async with solo(
        price, answer(), tools=[lookup], grounding={"output.total": {"copy": "results.lookup.price"}}
    ) as team:
        results = await asyncio.gather(*(team.run("job", {"n": n}) for n in range(50)))
    assert [(r.output["total"], r.usage.model_calls) for r in results] == [(21 * n, 2) for n in range(50)]


VALUES = st.one_of(st.none(), st.booleans(), st.integers(19, 22), st.sampled_from(["A", "21", "", [21], {"total": 21}]))
ARGUMENTS = st.dictionaries(st.sampled_from(["order", "count", "total", "x"]), VALUES, max_size=2)
CALLS = st.builds(ToolCall, st.sampled_from(["lookup", "wipe", "final_answer", "read_result", "nope"]), ARGUMENTS)
GOOD = st.sampled_from([call("lookup", order="A"), answer(total=21), '{"total": 21}'])


@given(st.lists(st.one_of(GOOD, CALLS, st.lists(CALLS, max_size=3), st.text(max_size=5)), min_size=1, max_size=6))
def test_no_script_succeeds_wrongly_or_gets_a_refused_call_run(script):
    ran = []

    @tool(effect="read")
    def lookup(order: str):
        ran.append(order)

    wipe = tool(lambda: ran.append(None), name="wipe")
    rules = {"output": TOTAL, "must_call": ["lookup"], "checks": ["output.total == 21"], "forbidden_tools": ["wipe"]}
    result = solo(*script, tools=[lookup, wipe], **rules).run_sync("job")
    assert all(isinstance(order, str) for order in ran)
    if result.status == "succeeded":
        assert ran
        assert result.output == {"total": 21}
    else:
        assert result.error.code != "internal"
