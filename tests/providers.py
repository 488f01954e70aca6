"""A server that speaks all four wires, and a strict check of requests against the official SDKs' types."""

import asyncio
import collections.abc
import inspect
import json
import types
import typing
from dataclasses import dataclass, field

import typing_extensions
from aiohttp import web

WIRES = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "anthropic",
    "/api/chat": "ollama",
    "/openai/v1/chat/completions": "chat",
}
PROVIDER = {"chat": "openai-chat", "responses": "openai", "anthropic": "anthropic", "ollama": "ollama"}
KEY = "sk-test-0123456789abcdef"


@dataclass
class Say:
    """A reply, in no wire's form. A call is (id, name, arguments)."""

    text: str = ""
    calls: list = field(default_factory=list)
    thinking: str = ""
    cut: bool = False
    refusal: str = ""
    usage: tuple = (100, 20, 0, 0)  # the whole prompt, the output, read from the cache, written to it


@dataclass
class Raw:
    """Exactly these bytes, or pieces. A piece may be something to await."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def final(**output):
    return Say(calls=[("c_end", "final_answer", output)])


def pieces(text, size=7):
    return [text[at : at + size] for at in range(0, len(text), size)]


def sse(*events):
    named = (f"event: {e['type']}\n" if isinstance(e, dict) and "type" in e else "" for e in events)
    return [
        f"{name}data: {e if isinstance(e, str) else json.dumps(e, ensure_ascii=False)}\n\n".encode()
        for name, e in zip(named, events, strict=True)
    ]


def streamed(parts):
    return Raw(parts, headers={"content-type": "text/event-stream"})


def chunk(delta=None, finish=None, **more):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return {"id": "r", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices, **more}


def _text(arguments):
    return json.dumps(arguments, ensure_ascii=False)


def chat(say, stream):
    prompt, output, read, written = say.usage
    details = {"cached_tokens": read, "cache_write_tokens": written}
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    usage["prompt_tokens_details"] = details
    finish = "length" if say.cut else "tool_calls" if say.calls else "stop"
    texts = {"reasoning_content": say.thinking, "content": say.text, "refusal": say.refusal}
    if not stream:
        calls = [{"id": i, "type": "function", "function": {"name": n, "arguments": _text(a)}} for i, n, a in say.calls]
        message = {"role": "assistant", **{k: v or None for k, v in texts.items()}, "tool_calls": calls or None}
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return {"id": "r", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice], "usage": usage}
    deltas = [{"role": "assistant"}, *({key: piece} for key, text in texts.items() for piece in pieces(text))]
    for at, (id, name, arguments) in enumerate(say.calls):
        head = {"index": at, "id": id, "type": "function", "function": {"name": name, "arguments": ""}}
        rest = [{"index": at, "function": {"arguments": piece}} for piece in pieces(_text(arguments))]
        deltas += [{"tool_calls": [each]} for each in (head, *rest)]
    return sse(*map(chunk, deltas), chunk({}, finish), chunk(usage=usage), "[DONE]")


def responses(say, stream):
    prompt, output, read, written = say.usage
    items, done = [], {"status": "completed"}
    if say.thinking:
        summary = [{"type": "summary_text", "text": say.thinking}]
        items.append(
            {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": f"sealed {say.thinking}"}
        )
    if say.text or say.refusal:
        part = {"type": "output_text", "text": say.text, "annotations": []}
        part = {"type": "refusal", "refusal": say.refusal} if say.refusal else part
        items.append({"type": "message", "id": "msg_1", "role": "assistant", "content": [part], **done})
    for at, (id, name, arguments) in enumerate(say.calls):
        call = {"call_id": id, "name": name, "arguments": _text(arguments)}
        items.append({"type": "function_call", "id": f"fc_{at}", **call, **done})
    usage = {"input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output}
    usage["input_tokens_details"] = {"cached_tokens": read, "cache_write_tokens": written}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    head = {"id": "r", "object": "response", "created_at": 1, "model": "m", "output": [], "tools": []}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "error": None}
    whole = head | {"output": items, "usage": usage, "status": "incomplete" if say.cut else "completed"}
    whole["incomplete_details"] = {"reason": "max_output_tokens"} if say.cut else None
    if not stream:
        return whole
    events = [("created", {"response": head | {"status": "in_progress"}})]
    for at, item in enumerate(items):
        place = {"item_id": item["id"], "output_index": at}
        blank = {
            "reasoning": {"encrypted_content": "sea"},
            "message": {"content": []},
            "function_call": {"arguments": ""},
        }
        events.append(("output_item.added", {"output_index": at, "item": item | blank[item["type"]]}))
        if item["type"] == "reasoning":
            events += [
                ("reasoning_summary_text.delta", place | {"summary_index": 0, "delta": p}) for p in pieces(say.thinking)
            ]
        elif item["type"] == "message":
            place["content_index"] = 0
            events.append(
                ("content_part.added", place | {"part": {"type": "output_text", "text": "", "annotations": []}})
            )
            events += [("output_text.delta", place | {"delta": p, "logprobs": []}) for p in pieces(say.text)]
        else:
            events += [("function_call_arguments.delta", place | {"delta": p}) for p in pieces(item["arguments"])]
        events.append(("output_item.done", {"output_index": at, "item": item}))
    events.append((whole["status"], {"response": whole}))
    return sse(*({"type": f"response.{kind}", "sequence_number": n, **e} for n, (kind, e) in enumerate(events)))


def anthropic(say, stream):
    prompt, output, read, written = say.usage
    usage = {"input_tokens": prompt - read - written, "output_tokens": output}
    usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    blocks = [{"type": "thinking", "thinking": say.thinking, "signature": f"sealed {say.thinking}"}] * bool(
        say.thinking
    )
    blocks += [{"type": "text", "text": say.text or say.refusal}] * bool(say.text or say.refusal)
    blocks += [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in say.calls]
    stop = "refusal" if say.refusal else "max_tokens" if say.cut else "tool_use" if say.calls else "end_turn"
    head = {"id": "r", "type": "message", "role": "assistant", "model": "m", "content": []}
    if not stream:
        return head | {"content": blocks, "stop_reason": stop, "usage": usage}
    events = [{"type": "message_start", "message": head | {"usage": usage | {"output_tokens": 1}}}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        blank = {key: type(block[key])() for key in ("thinking", "signature", "text", "input") if key in block}
        deltas = [{"type": f"{key}_delta", key: p} for key in ("thinking", "text") for p in pieces(block.get(key, ""))]
        deltas += [{"type": "signature_delta", "signature": block["signature"]}] if "signature" in block else []
        deltas += [
            {"type": "input_json_delta", "partial_json": p}
            for p in pieces(_text(block["input"]) if block.get("input") else "")
        ]
        events.append({"type": "content_block_start", "index": index, "content_block": block | blank})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    last = {"output_tokens": output, "input_tokens": None}
    return sse(
        *events, {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": last}, {"type": "message_stop"}
    )


def ollama(say, stream):
    def line(message, **more):
        return {"model": "m", "message": {"role": "assistant", "content": "", **message}, "done": False, **more}

    calls = [{"id": i, "function": {"name": n, "arguments": a}} for i, n, a in say.calls]
    end = {"done": True, "done_reason": "length" if say.cut else "stop"}
    end |= {"prompt_eval_count": say.usage[0], "eval_count": say.usage[1]}
    if not stream:
        return line({"content": say.text, "thinking": say.thinking, "tool_calls": calls}, **end)
    messages = [*({"thinking": p} for p in pieces(say.thinking)), *({"content": p} for p in pieces(say.text))]
    lines = [*map(line, [*messages, *({"tool_calls": [call]} for call in calls)]), line({}, **end)]
    return [json.dumps(each).encode() + b"\n" for each in lines]  # Go escapes line separators too


RENDER = {"chat": chat, "responses": responses, "anthropic": anthropic, "ollama": ollama}


class Provider:
    """Gives the lines of `script` in turn and repeats the last, or calls it with each request's body."""

    def __init__(self):
        self.script, self.requests, self.headers, self.paths = [], [], [], []
        self.busy = self.busiest = 0

    async def __aenter__(self):
        app = web.Application()
        app.router.add_post("/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2000).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def settings(self, wire="chat", **more):
        url = f"{self.url}/v1" if wire in ("chat", "responses") else self.url
        return {"provider": PROVIDER[wire], "base_url": url, "name": "m", "api_key": KEY, **more}

    def asked(self, name):
        return [request for request in self.requests if request["model"] == name]

    async def _handle(self, request):
        body, script = await request.json(), self.script
        self.requests.append(body)
        self.headers.append(request.headers)
        self.paths.append(request.path_qs)
        self.busy += 1
        self.busiest = max(self.busy, self.busiest)
        try:
            line = script(body) if callable(script) else script[min(len(self.requests), len(script)) - 1]
            line = await line if inspect.isawaitable(line) else line
        finally:
            self.busy -= 1
        if isinstance(line, Say):
            wire = WIRES.get(request.path, "chat")
            kind = "application/x-ndjson" if wire == "ollama" else "text/event-stream"
            line = Raw(
                RENDER[wire](line, body.get("stream")), headers={"content-type": kind} if body.get("stream") else {}
            )
        line = line if isinstance(line, Raw) else Raw(line)
        response = web.StreamResponse(status=line.status, headers={"content-type": "application/json", **line.headers})
        await response.prepare(request)
        for part in line.body if isinstance(line.body, list) else [line.body]:
            if inspect.isawaitable(part):
                await part
            else:
                await response.write(part if isinstance(part, bytes) else json.dumps(part).encode())
        return response


def hang():
    return asyncio.sleep(3600)


def misfit(value, kind, at="request"):
    """Where a value does not fit a type of an SDK. Unlike pydantic, this refuses unknown keys."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind in (object, typing.Any):
        return None
    if origin in (typing.Annotated, typing.Required, typing.NotRequired):
        return misfit(value, args[0], at)
    if origin in (typing.Union, types.UnionType):
        found = [misfit(value, each, at) for each in args]
        return max(found, key=len) if all(found) else None
    if origin is typing.Literal:
        return None if value in args else f"{at} is not one of {args}"
    if typing_extensions.is_typeddict(kind):
        if not isinstance(value, dict):
            return f"{at} is not an object"
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        required = {key for key, hint in hints.items() if typing.get_origin(hint) is typing.Required}
        if wrong := (value.keys() - hints.keys()) | (required - value.keys()):
            return f"{at} has or lacks {wrong}"
        return next(filter(None, (misfit(item, hints[key], f"{at}.{key}") for key, item in value.items())), None)
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        if not isinstance(value, list):
            return f"{at} is not a list"
        return next(filter(None, (misfit(item, args[0], f"{at}[{n}]") for n, item in enumerate(value))), None)
    is_one = isinstance(value, (int, float) if kind is float else origin or kind)
    return None if is_one else f"{at} is not {kind}"
