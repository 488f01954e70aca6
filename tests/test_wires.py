"""One suite for every wire, streamed and not, with the official SDKs as the judges of both directions."""

import asyncio
import base64
import json
import random
from itertools import pairwise
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from providers import KEY, RENDER, Provider, Raw, Say, final, hang, misfit, streamed
from pydantic import BaseModel, Field

from catherd import Agent, Contract, ModelError, Request, Team, tool
from catherd.models.base import Conversation, Prompt
from catherd.models.catalog import Catalog
from catherd.models.streams import Events

AWKWARD = 'naïve 订单 🐈 \u2028\u2029\x85 "quoted" \\ data: x\n\nend'
PNG, PDF = b"\x89PNG\r\n\x1a\n" + bytes(40), b"%PDF-1.4\n1 0 obj << /Type /Page >> endobj"
wires = pytest.mark.parametrize("wire", RENDER)
streams = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


class Place(BaseModel):
    city: str
    floor: int = Field(0, ge=0, le=99)


@tool(effect="read")
def lookup(order: str, to: Place | None = None, speed: Literal["slow", "fast"] = "slow") -> str:
    """Look an order up."""
    if order == "bad":
        raise LookupError("no such order")
    return f"{order} is paid"


def team(settings, sources=None, **contract):
    clerk = Agent(
        "clerk", instructions="You look up orders.", handles=["job"], tools=[lookup], sources=list(sources or ())
    )
    return Team(
        [clerk], [Contract("job", objective="Work.", **contract)], models={"default": settings}, sources=sources
    )


def fits_the_sdk(wire, body):
    if wire == "ollama":
        from ollama._types import ChatRequest, Message, Options

        # Its client has no names yet for the two fields that keep a prompt whole; test_live_models tries those.
        assert body.keys() - ChatRequest.model_fields.keys() == {"truncate", "shift"}
        assert body["options"].keys() <= Options.model_fields.keys()
        messages = [
            Message(**m | {"images": [{"value": data} for data in m.get("images", ())]}) for m in body["messages"]
        ]
        ChatRequest.model_validate(body | {"messages": messages})
        return
    from anthropic.types.message_create_params import MessageCreateParams
    from openai.types.chat.completion_create_params import CompletionCreateParams
    from openai.types.responses.response_create_params import ResponseCreateParams

    kind = {"chat": CompletionCreateParams, "responses": ResponseCreateParams, "anthropic": MessageCreateParams}[wire]
    assert misfit(body, kind) is None
    assert misfit(body | {"surprise": 1}, kind)


@wires
@streams
async def test_a_task_gives_the_same_result_and_usage_on_every_wire(provider, wire, stream):
    calls = [("a", "lookup", {"order": AWKWARD, "to": {"city": "Oslo"}}), ("b", "lookup", {"order": "bad"})]
    thinking = "Two lookups." if wire != "chat" else ""  # OpenAI's own types have no field for it
    provider.script = [Say("Looking.", calls, thinking), Say("Hm."), Say(), final(note=AWKWARD)]
    made = team(provider.settings(wire, stream=stream, max_tokens=500, price={"input": 2, "output": 10}))
    result = await made.run("job")
    assert (result.error, result.output) == (None, {"note": AWKWARD})
    assert (result.usage.input_tokens, result.usage.output_tokens, result.usage.tool_calls) == (400, 80, 2)
    assert result.usage.cost == pytest.approx((400 * 2 + 80 * 10) / 1e6)
    for body in provider.requests:
        fits_the_sdk(wire, body)
        assert bool(body.get("stream")) == stream
    last = json.dumps(provider.requests[-1], ensure_ascii=False)
    assert (
        last.index("Looking.")
        < last.index(json.dumps(f"{AWKWARD} is paid", ensure_ascii=False))
        < last.index("no such order")
    )
    assert KEY in (provider.headers[0].get("x-api-key"), provider.headers[0].get("authorization", "")[7:])


@wires
@streams
async def test_the_mock_replies_mean_the_same_to_the_official_sdks(provider, wire, stream):
    provider.script = [Say(AWKWARD, [("a", "lookup", {"order": AWKWARD})], "Hm.")]
    ask = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    options = {"base_url": provider.settings(wire)["base_url"], "api_key": KEY, "_strict_response_validation": True}
    if wire == "ollama":
        from ollama import AsyncClient

        got = await AsyncClient(provider.url).chat(**ask, stream=stream)
        parts = [part async for part in got] if stream else [got]
        [call] = [call.function.arguments for part in parts for call in part.message.tool_calls or ()]
        seen = "".join(p.message.content for p in parts), call, parts[-1].prompt_eval_count, parts[-1].eval_count
    elif wire == "anthropic":
        from anthropic import AsyncAnthropic

        async with AsyncAnthropic(**options) as client:
            if stream:
                async with client.messages.stream(**ask, max_tokens=9) as events:
                    got = await events.get_final_message()
            else:
                got = await client.messages.create(**ask, max_tokens=9)
        seen = got.content[1].text, got.content[2].input, got.usage.input_tokens, got.usage.output_tokens
    else:
        from openai import AsyncOpenAI

        async with AsyncOpenAI(**options) as client:
            api, ask = (
                (client.chat.completions, ask) if wire == "chat" else (client.responses, {"model": "m", "input": "Hi"})
            )
            if stream:
                async with api.stream(**ask) as events:
                    got = await (events.get_final_completion() if wire == "chat" else events.get_final_response())
            else:
                got = await api.create(**ask)
        if wire == "chat":
            said, used = got.choices[0].message, got.usage
            seen = (
                said.content,
                json.loads(said.tool_calls[0].function.arguments),
                used.prompt_tokens,
                used.completion_tokens,
            )
        else:
            seen = got.output_text, json.loads(got.output[2].arguments), got.usage.input_tokens, got.usage.output_tokens
    assert seen == (AWKWARD, {"order": AWKWARD}, 100, 20)


@wires
@streams
async def test_opaque_data_goes_back_unchanged_and_only_to_its_issuer(provider, wire, stream):
    provider.script = [
        Say(calls=[("a", "lookup", {"order": "A"})], thinking="private"),
        Raw({"error": "down"}, 500),
        final(),
    ]
    async with Provider() as other:
        other.script = [Say(calls=[("b", "lookup", {"order": "B"})])]
        models = {"default": provider.settings(wire, stream=stream, fallback="other"), "other": other.settings(wire)}
        clerk = Agent("clerk", handles=["job"], tools=[lookup])
        assert (await Team([clerk], [Contract("job", objective="Work.")], models=models).run("job")).error is None
    expected = "sealed private" if wire in ("responses", "anthropic") else "private"
    assert [f'"{expected}"' in json.dumps(body) for body in provider.requests] == [False, True, True]
    assert "private" not in json.dumps(other.requests) and "A is paid" in json.dumps(other.requests)


@wires
@streams
async def test_a_cut_reply_runs_nothing_although_its_arguments_parse(provider, wire, stream):
    provider.script = [Say(calls=[("a", "lookup", {"order": "A"})], cut=True)]
    result = await team(provider.settings(wire, stream=stream)).run("job")
    assert (result.error.code, result.usage.tool_calls) == ("cut_off", 0)
    assert "cut off" in json.dumps(provider.requests[1])
    fits_the_sdk(wire, provider.requests[-1])


@pytest.mark.parametrize("wire", ["chat", "responses", "anthropic"])
async def test_a_providers_refusal_is_not_an_answer_even_where_text_is_wanted(provider, wire):
    provider.script = [Say(refusal="I cannot help.")]
    assert (await team(provider.settings(wire), output=str).run("job")).error.code == "declined"


@wires
@streams
async def test_blank_and_repeated_ids_are_replaced_and_each_call_gets_one_result(provider, wire, stream):
    calls = [(id, "lookup", {"order": order}) for id, order in [("x", "A"), ("x", "B"), ("", "C"), ("", "D")]]
    provider.script = [Say(calls=calls, thinking="Hm."), final()]
    assert (await team(provider.settings(wire, stream=stream)).run("job")).usage.tool_calls == 4
    ids = []
    json.loads(
        json.dumps(provider.requests[1]),
        object_hook=lambda o: ids.append(
            next((o[k] for k in ("call_id", "tool_call_id", "tool_use_id", "id") if k in o), None)
        ),
    )
    ids = [id for id in ids if id not in (None, "rs_1")]
    assert ids[:4] == ids[4:] and len(set(ids)) == 4 and all(ids)


@wires
async def test_a_stream_that_stops_or_errs_is_dropped_and_tried_again(provider, wire):
    whole = RENDER[wire](Say("Paying.", [("a", "lookup", {"order": "A"})]), True)
    error = (
        b'{"error": "overloaded"}\n'
        if wire == "ollama"
        else b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'
    )
    provider.script = [streamed(whole[: -3 if wire == "chat" else -1]), streamed([*whole[:3], error]), final(ok=True)]
    result = await team(provider.settings(wire, stream=True)).run("job")
    assert (result.output, result.usage.tool_calls, result.usage.model_calls) == ({"ok": True}, 0, 1)
    assert len(provider.requests) == 3


@wires
async def test_a_stream_that_stalls_times_out(provider, wire):
    provider.script = [streamed([*RENDER[wire](Say("A few words."), True)[:2], hang()])]
    result = await team(provider.settings(wire, stream=True, timeout="200ms", retries=0)).run("job")
    assert "no reply within 0.2 s" in result.error.message


@wires
async def test_a_server_that_does_not_stream_is_read_all_the_same(provider, wire):
    provider.script = [RENDER[wire](final(ok=True), False)]
    assert (await team(provider.settings(wire, stream=True)).run("job")).output == {"ok": True}


@wires
@pytest.mark.parametrize(
    "body",
    [b"<html>Bad gateway</html>", b"", b"[1]", b"{}", b'{"choices": 1, "output": 1, "content": 1, "message": 1}'],
)
async def test_what_is_not_a_reply_is_a_clear_failure(provider, wire, body):
    provider.script = [Raw(body)]
    error = (await team(provider.settings(wire, retries=0)).run("job")).error
    assert (error.code, provider.url[7:] in error.message, "Error:" in error.message) == ("model_error", True, False)


@wires
async def test_a_stream_cut_at_any_bytes_gives_the_same_reply(provider, wire, tmp_path):
    say, chance = Say(AWKWARD, [("a", "lookup", {"order": AWKWARD}), ("b", "lookup", {})], AWKWARD), random.Random(7)
    models = Catalog({"default": provider.settings(wire, retries=0)}, {}, tmp_path)
    talk, data = Conversation("", (), [Prompt("Hi")]), b"".join(RENDER[wire](say, True))
    provider.script = [say]
    expected = await models.get("default").complete(Request(talk))
    for _ in range(10):
        sent = data.replace(b"\n", chance.choice([b"\n", b"\r\n", b"\r"]))
        cuts = [0, *sorted(chance.sample(range(1, len(sent)), 60)), len(sent)]
        provider.script, heard = (
            [streamed([part for a, b in pairwise(cuts) for part in (sent[a:b], asyncio.sleep(0))])],
            [],
        )
        assert await models.get("default").complete(Request(talk, listen=heard.append)) == expected
        assert [("".join(d.text for d in heard if d.part == part)) for part in ("text", "thinking")] == [AWKWARD] * 2
    provider.script = [streamed([data[: len(data) // 2]])]
    with pytest.raises(ModelError):
        await models.get("default").complete(Request(talk, listen=heard.append))
    await models.close()


@given(
    st.lists(
        st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), min_size=1), min_size=1, max_size=3),
        max_size=5,
    ),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.integers(0, 400)),
    st.booleans(),
)
def test_the_stream_reader_does_not_depend_on_where_bytes_are_cut(events, newline, cuts, is_closed):
    blocks = (
        "".join(f"{line}{newline}" for line in (": comment", "event: x", *(f"data: {d}" for d in lines)))
        for lines in events
    )
    text = newline.join(blocks)
    data, reader = ("\ufeff" + (text + newline if is_closed else text.removesuffix(newline))).encode(), Events()
    cuts = [0, *sorted(cuts), 10**6]
    found = [event for a, b in pairwise(cuts) for event in reader.feed(data[a:b])]
    assert [*found, *reader.end()] == ["\n".join(lines).encode() for lines in events]


@wires
async def test_images_and_pdfs_reach_the_model_and_not_the_journal(provider, wire, write):
    write({"scans/a.jpg": PNG, "scans/b.pdf": PDF, "scans/c.txt": "text", "secret.png": PNG})
    provider.script = [Say(calls=[("a", "lookup", {"order": "A"})]), final()]
    made = team(provider.settings(wire), {"scans": "scans/*"}, attach="${{ input.files }}")
    result = await made.run("job", {"files": ["scans/a.jpg", "scans/b.pdf"]})
    if wire == "ollama":
        assert "no PDFs" in result.error.message
        result = await made.run("job", {"files": "scans/a.jpg"})
    assert result.error is None
    fits_the_sdk(wire, provider.requests[1])
    sent, png = json.dumps(provider.requests[1]), base64.b64encode(PNG).decode()
    assert sent.count(png) == 1 and (
        wire == "ollama" or ("image/png" in sent and base64.b64encode(PDF).decode() in sent)
    )
    assert not any(png.encode() in record.body for record in await made.records(result.run_id))
    for name, message in [("secret.png", "unknown source or file"), ("scans/c.txt", "is not a PNG")]:
        assert message in (await made.run("job", {"files": name})).error.message


async def test_anthropic_gets_cache_marks_results_together_and_an_unchanging_prefix(provider):
    provider.script = [
        Say(calls=[("a.b:0", "lookup", {"order": "A"}), ("b", "lookup", {"order": "bad"})]),
        Say("Hm."),
        final(),
    ]
    await team(provider.settings("anthropic")).run("job")
    _, second, third = provider.requests
    results = second["messages"][2]["content"]
    assert [(r["is_error"], "cache_control" in r) for r in results] == [(False, False), (True, True)]
    assert results[0]["tool_use_id"] == second["messages"][1]["content"][0]["id"] != "a.b:0"
    assert [json.dumps(body).count("cache_control") for body in provider.requests] == [2, 2, 2]
    del results[1]["cache_control"]
    assert (third["messages"][:3], third["system"], third["tools"]) == (
        second["messages"],
        second["system"],
        second["tools"],
    )
    await team(provider.settings("anthropic", prompt_cache=False)).run("job")
    assert "cache_control" not in json.dumps(provider.requests[-1])


async def test_responses_stores_nothing_and_drops_reasoning_that_it_could_not_take_back(provider):
    first = RENDER["responses"](Say(calls=[("a", "lookup", {"order": "A"})], thinking="Hm."), False)
    del first["output"][0]["encrypted_content"]
    provider.script = [first, final()]
    await team(provider.settings("responses")).run("job")
    body = provider.requests[1]
    assert (body["store"], [item.get("id") for item in body["input"]]) == (False, [None] * 3)
