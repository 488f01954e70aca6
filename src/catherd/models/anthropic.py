"""Anthropic's Messages API, with prompt caching."""

import re
from collections.abc import Iterator
from typing import Any

from catherd.models.base import Attachment, Delta, Offer, Prompt, Reply, Request, ToolCall, ToolResult, Turn
from catherd.models.wire import Gatherer, Wire, arguments, declined, joined, raw, replayed, tokens
from catherd.spec.schema import Json
from catherd.spec.values import decode, digest

MAX_TOKENS = 8192  # the API has no default
_CACHE = {"cache_control": {"type": "ephemeral"}}
_ID = re.compile(r"[A-Za-z0-9_-]+")
_CUT = ("max_tokens", "model_context_window_exceeded", "pause_turn")


class _Blocks(Gatherer):
    def __init__(self) -> None:
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def add(self, event: Json) -> Iterator[Delta]:
        kind = event.get("type")
        if kind == "content_block_delta":
            index, delta = event["index"], event["delta"]
            block = self._blocks[index]
            for key in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
                self._pieces.setdefault((index, key), []).append("" + delta[key])
            yield Delta("text", delta.get("text", ""))
            yield Delta("thinking", delta.get("thinking", ""))
            yield Delta("arguments", delta.get("partial_json", ""), block.get("name", ""))
        elif kind == "content_block_start":
            self._blocks[event["index"]] = dict(event["content_block"])
        elif kind == "message_start":
            self._usage |= event["message"].get("usage") or {}
        elif kind == "message_delta":
            self._message |= event["delta"]
            self._usage |= {key: count for key, count in (event.get("usage") or {}).items() if count is not None}
        elif kind == "message_stop":
            self.is_whole = True

    def payload(self) -> Json:
        for (index, key), pieces in self._pieces.items():
            block, text = self._blocks[index], "".join(pieces)
            block |= (
                {"input": text or block.get("input")}
                if key == "partial_json"
                else {key: f"{block.get(key) or ''}{text}"}
            )
        return self._message | {"content": list(self._blocks.values()), "usage": self._usage}


class Anthropic(Wire):
    path, gatherer = "/v1/messages", _Blocks

    def headers(self, key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}

    def body(self, request: Request, stream: bool) -> Json:
        talk, messages = request.conversation, list[Json]()
        # The results of one turn's calls must come together, in one message.
        for role, blocks in talk.rendered(self, self._turn):
            if not messages or messages[-1]["role"] != role:
                messages.append({"role": role, "content": []})
            messages[-1]["content"] += blocks
        # One mark after the tools and the system prompt, which tasks share, and one after the conversation so far.
        mark = {} if self.settings.prompt_cache is False else _CACHE
        if mark and messages:
            messages[-1]["content"][-1] = decode(messages[-1]["content"][-1]) | mark
        body = {"messages": messages, **self.tools(request), "max_tokens": request.max_tokens or MAX_TOKENS}
        if request.eager and talk.tools:
            body["tools"] = [tool | {"eager_input_streaming": True} for tool in decode(body["tools"])]
        if talk.system.strip():
            body["system"] = [{"type": "text", "text": talk.system, **mark}]
        return {**self.temperature, **self.settings.options, **body, "stream": stream}

    def offer(self, offer: Offer, schema: Json) -> Json:
        return {"name": offer.name, "description": offer.description, "input_schema": schema}

    def read(self, payload: Json) -> Reply:
        content, usage, stop = payload["content"], payload.get("usage") or {}, payload.get("stop_reason")
        read, written = (tokens(usage.get(f"cache_{how}_input_tokens")) for how in ("read", "creation"))
        reply = Reply(
            text=joined([block for block in content if block["type"] == "text"]),
            calls=[
                ToolCall(str(block["name"]), arguments(block.get("input")), str(block.get("id") or ""))
                for block in content
                if block["type"] == "tool_use"
            ],
            cut=stop in _CUT,
            input_tokens=tokens(usage.get("input_tokens")) + read + written,
            output_tokens=tokens(usage.get("output_tokens")),
            cached_tokens=read,
            cache_write_tokens=written,
        )
        if stop == "refusal":
            reply.calls = declined((payload.get("stop_details") or {}).get("explanation") or "no reason was given")
        elif (reply.text or reply.calls) and any(block["type"] not in ("text", "tool_use") for block in content):
            # A call's place among the thinking blocks counts, and the call itself is kept in the reply.
            reply.opaque = self.sealed([{"type": "tool_use"} if b["type"] == "tool_use" else b for b in content])
        return reply

    def _turn(self, turn: Turn) -> tuple[str, list[Any]]:
        if isinstance(turn, Prompt):
            return "user", [*(raw(_file(file)) for file in turn.files), raw(_text(turn.text))]
        if isinstance(turn, ToolResult):
            result = {"type": "tool_result", "tool_use_id": _id(turn.id), "content": _text(turn.text)["text"]}
            return "user", [raw(result | {"is_error": not turn.ok})]
        calls = iter([{"type": "tool_use", "id": _id(c.id), "name": c.name, "input": replayed(c)} for c in turn.calls])
        blocks: list[Json] = [
            next(calls) if b["type"] == "tool_use" else b for b in self.unsealed(turn) or [_text(turn.text, "")]
        ]
        blocks = [block for block in (*blocks, *calls) if block["type"] != "text" or block["text"].strip()]
        return "assistant", [raw(block) for block in blocks or [_text("")]]


def _text(text: str, otherwise: str = "(empty)") -> Json:
    """The API refuses blank text."""
    return {"type": "text", "text": text if text.strip() else otherwise}


def _id(given: str) -> str:
    """After a fallback the ids are another provider's, and may hold what this one refuses."""
    return given if _ID.fullmatch(given) else f"call_{digest(given)}"


def _file(file: Attachment) -> Json:
    source = {"type": "base64", "media_type": file.media_type, "data": file.data}
    return {"type": "image" if file.is_image else "document", "source": source}
