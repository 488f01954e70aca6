"""What real model servers send that the specifications do not allow. test_wires has those that every wire shares."""

import json
import time
from typing import Annotated, Literal

import pytest
from providers import Raw, Say, final, sse, streamed
from pydantic import BaseModel, Field

from catherd import Agent, Contract, Team, tool

ran = []


@tool(effect="read")
def note(text: str = "", to: dict | None = None) -> str:
    ran.append((text, to))
    return "noted"


async def run(provider, *script, wire="chat", tools=(note,), output=None, **settings):
    ran.clear()
    provider.script, provider.requests = [*script, final()], []
    contract = Contract("job", objective="Work.", **({"output": output} if output else {}))
    agent = Agent("clerk", handles=["job"], tools=tools)
    return await Team([agent], [contract], models={"default": provider.settings(wire, **settings)}).run("job")


def reply(*arguments, finish="tool_calls", content=None, **more):
    calls = [{"id": f"c{n}", "function": {"name": "note", "arguments": a}} for n, a in enumerate(arguments)]
    return {"choices": [{"message": {"content": content, "tool_calls": calls}, "finish_reason": finish}], **more}


def chunks(*pieces, after=()):
    deltas = [{"choices": [{"delta": {"tool_calls": [piece]}}]} for piece in pieces]
    return streamed(sse(*deltas, {"choices": [{"delta": {}, "finish_reason": "stop"}]}, *after, "[DONE]"))


@pytest.mark.parametrize(
    ("sent", "text"),
    [("", ""), (None, ""), ("null", ""), ({"text": "a"}, "a"), ('"{\\"text\\": \\"a\\"}"', "a"), ("{oops", None)],
)
async def test_arguments_are_read_where_their_meaning_is_plain_and_always_replayed_as_json(provider, sent, text):
    await run(provider, reply(sent))
    assert ran == ([] if text is None else [(text, None)])
    replayed = provider.requests[1]["messages"][2]["tool_calls"][0]["function"]["arguments"]
    assert json.loads(replayed) == ({"text": text} if text else {})


async def test_json_text_is_decoded_again_only_where_an_object_is_wanted(provider):
    await run(provider, reply(json.dumps({"text": '{"a": 1}', "to": '{"a": 1}'})))
    assert ran == [('{"a": 1}', {"a": 1})]


@pytest.mark.parametrize("index", [{}, {"index": 0}, {"index": None}])
async def test_streamed_calls_are_told_apart_without_a_useful_index(provider, index):
    pieces = [
        {"id": "a", "function": {"name": "note", "arguments": '{"text": '}},
        {"function": {"arguments": '"one"}'}},
        {"id": "b", "function": {"name": "note", "arguments": '{"text"'}},
        {"id": "b", "function": {"arguments": ': "two"}'}},
    ]
    await run(provider, chunks(*(piece | index for piece in pieces)), stream=True)
    assert sorted(ran) == [("one", None), ("two", None)]


@pytest.mark.parametrize("finish", ["stop", None, "something_new"])
async def test_calls_count_whatever_the_metadata_says(provider, finish):
    await run(provider, reply('{"text": "a"}', finish=finish, id=None, created="soon", service_tier="new", usage=None))
    assert ran == [("a", None)]


async def test_usage_comes_from_any_chunk_and_is_estimated_where_it_is_missing(provider):
    end = {"id": "a", "function": {"name": "final_answer", "arguments": "{}"}}
    told = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}
    used = (await run(provider, chunks(end, after=[told, {"usage": None}]), stream=True)).usage
    assert (used.input_tokens, used.output_tokens) == (7, 3)
    used = (await run(provider, chunks(end), stream=True)).usage
    assert used.input_tokens > 50 and used.output_tokens > 0


@pytest.mark.parametrize(
    ("body", "status", "requests"),
    [
        ({"error": {"message": "overloaded"}}, 200, 2),
        ({"error": {"code": 400, "message": "too long"}}, 200, 1),
        ([{"error": {"message": "in a list"}}], 503, 2),
        ({"error": {"type": "insufficient_quota", "message": "pay up"}}, 429, 1),
        ({"error": {"message": "no such model"}}, 404, 1),
    ],
)
async def test_an_error_is_classified_by_its_body(provider, body, status, requests):
    result = await run(provider, Raw(body, status, {"retry-after": "0"}))
    assert (len(provider.requests), result.status) == (requests, "succeeded" if requests == 2 else "failed")


async def test_retry_after_is_obeyed_by_one_layer_of_retries(provider):
    times = []
    slow_down = Raw({"error": "slow down"}, 429, {"retry-after-ms": "150"})
    provider.script = lambda body: times.append(time.monotonic()) or slow_down
    agent = Agent("clerk", handles=["job"])
    result = await Team([agent], [Contract("job", objective="Work.")], models={"default": provider.settings()}).run(
        "job"
    )
    assert (result.error.code, len(times)) == ("model_error", 3)
    assert times[2] - times[0] >= 0.3


@pytest.mark.parametrize(
    "text",
    ['<think>{"n": 0}?</think>{"n": 1}', 'maybe {"n": 0}</think>\n{"n": 1}', '```json\n{"n": 1}\n```', 'So: {"n": 1}.'],
)
async def test_wrapping_is_set_aside(provider, text):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    assert (await run(provider, Say(text), output=schema)).output == {"n": 1}


@pytest.mark.parametrize("end", ["</tool_call>", ""])
async def test_a_call_left_in_the_text_is_a_call_and_no_answer(provider, end):
    result = await run(provider, Say(f'<tool_call>{{"name": "note", "arguments": {{"text": "a"}}}}{end}'))
    assert (ran, result.output) == ([("a", None)], {})


async def test_ollama_is_told_its_window_and_may_not_shorten_the_prompt(provider):
    refusal = Raw({"error": "the input length exceeds the context length"}, 400)
    result = await run(provider, refusal, wire="ollama", window=2048)
    assert (provider.requests[0]["options"]["num_ctx"], provider.requests[0]["truncate"]) == (2048, False)
    assert "`window` is 2048" in result.error.message


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]


@pytest.mark.parametrize("wire", ["chat", "responses", "anthropic", "ollama"])
async def test_a_schema_is_rewritten_for_the_provider_and_the_original_still_judges(provider, wire):
    def adopt(pet: Annotated[Cat | Dog, Field(discriminator="kind")], tags: dict[str, int]) -> None:
        ran.append(pet)

    calls = [("a", "adopt", {"pet": pet, "tags": {"x": 1}}) for pet in ({"kind": "cat"}, {"kind": "dog"})]
    await run(provider, Say(calls=calls), wire=wire, tools=[tool(adopt, effect="read")])
    offered = json.dumps(provider.requests[0]["tools"])
    assert ran == [Dog(kind="dog")]
    assert "$ref" not in offered and "lives" in offered
