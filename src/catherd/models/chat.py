"""OpenAI's Chat Completions, and the many servers that imitate it."""

from collections.abc import Iterator
from typing import Any

from catherd.models.base import Attachment, Delta, ModelError, Offer, Prompt, Reply, Request, ToolCall, ToolResult, Turn
from catherd.models.wire import Gatherer, Wire, arguments, declined, joined, raw, replayed, tokens
from catherd.spec.schema import Json
from catherd.spec.values import as_text

_THINKING = ("reasoning_content", "reasoning")
_OPAQUE = (*_THINKING, "reasoning_details", "thinking_blocks", "extra_content")


class _Chunks(Gatherer):
    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = {}
        self._opaque: Json = {}
        self._calls: list[Json] = []
        self._usage: Json = {}
        self._finish: str | None = None

    def add(self, event: Json) -> Iterator[Delta]:
        self._usage |= event.get("usage") or {}
        choice = (event.get("choices") or [{}])[0]
        self._finish = choice.get("finish_reason") or self._finish
        self.is_whole |= bool(self._finish or event.get("done"))
        delta = choice.get("delta") or {}
        for key in ("content", "refusal", *_OPAQUE):
            if not (value := joined(delta.get(key)) if key == "content" else delta.get(key)):
                continue
            if isinstance(value, str):
                self._texts.setdefault(key, []).append(value)
                yield Delta("thinking" if key in _THINKING else "text", value)
            elif isinstance(value, list):
                self._opaque.setdefault(key, []).extend(value)
            else:
                self._opaque[key] = value
        for piece in delta.get("tool_calls") or ():
            function = piece.get("function") or {}
            call = self._call(piece, function)
            call["name"] = call["name"] or function.get("name")
            call["extra_content"] = piece.get("extra_content") or call.get("extra_content")
            call["text"].append(text := "" if (sent := function.get("arguments")) is None else as_text(sent))
            yield Delta("arguments", text, call["name"] or "")

    def _call(self, piece: Json, function: Json) -> Json:
        """The call that a fragment belongs to. Servers leave out the index, the id or both, or repeat either."""
        index, given = piece.get("index"), piece.get("id")
        for call in reversed(self._calls):
            if index in (None, call["index"]) and (not given or given == call["id"]):
                has_ended = call["name"] and function.get("name") and isinstance(arguments(_text(call) or "{"), dict)
                if not has_ended or (given and not str(function.get("arguments") or "").startswith("{")):
                    return call
                break
        self._calls.append(call := {"index": index, "id": given, "name": None, "text": []})
        return call

    def payload(self) -> Json:
        calls = [call | {"function": {"name": call["name"], "arguments": _text(call)}} for call in self._calls]
        message = {key: "".join(parts) for key, parts in self._texts.items()} | self._opaque | {"tool_calls": calls}
        return {"choices": [{"message": message, "finish_reason": self._finish}], "usage": self._usage}


def _text(call: Json) -> str:
    return "".join(call["text"])


class Chat(Wire):
    path, gatherer = "/chat/completions", _Chunks
    cap_field = "max_tokens"

    def body(self, request: Request, stream: bool) -> Json:
        talk = request.conversation
        turns = talk.rendered(self, lambda turn: raw(self._message(turn)))
        body = {"messages": [{"role": "system", "content": talk.system}, *turns], **self.tools(request)}
        if request.max_tokens:
            body[self.cap_field] = request.max_tokens
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return {**self.temperature, **self.settings.options, **body}

    def offer(self, offer: Offer, schema: Json) -> Json:
        function = {"name": offer.name, "description": offer.description, "parameters": schema}
        return {"type": "function", "function": function}

    def read(self, payload: Json) -> Reply:
        choice, usage = payload["choices"][0], payload.get("usage") or {}
        message, finish = choice["message"], choice.get("finish_reason")
        if finish in ("error", "insufficient_system_resource"):
            raise ModelError(f"the reply broke off: {as_text(choice.get('error') or finish)}", transient=True)
        sent, details = message.get("tool_calls") or (), usage.get("prompt_tokens_details") or {}
        prompt, cost = tokens(usage.get("prompt_tokens")), usage.get("cost")
        opaque = {key: message[key] for key in _OPAQUE if message.get(key)}
        if any(extras := [call.get("extra_content") for call in sent]):
            opaque["calls"] = extras
        reply = Reply(
            text=joined(message.get("content")),
            calls=[
                ToolCall(str(c["function"]["name"]), arguments(c["function"].get("arguments")), str(c.get("id") or ""))
                for c in sent
            ],
            cut=finish == "length",
            input_tokens=prompt,
            # Gemini counts thinking in the total alone.
            output_tokens=max(
                tokens(usage.get("completion_tokens")), prompt and tokens(usage.get("total_tokens")) - prompt
            ),
            cached_tokens=tokens(details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")),
            cache_write_tokens=tokens(details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens")),
            cost=cost if self.settings.provider == "openrouter" and isinstance(cost, float) and cost > 0 else None,
            opaque=self.sealed(opaque),
        )
        if message.get("refusal") or finish == "content_filter":
            reply.calls, reply.opaque = declined(str(message.get("refusal") or finish)), None
        return reply

    def _message(self, turn: Turn) -> Json:
        if isinstance(turn, Prompt):
            parts = turn.files and [*map(_file, turn.files), {"type": "text", "text": turn.text}]
            return {"role": "user", "content": parts or turn.text}
        if isinstance(turn, ToolResult):
            return {"role": "tool", "tool_call_id": turn.id, "content": turn.text}
        message: Json = {"role": "assistant", "content": turn.text or (None if turn.calls else "(empty)")}
        opaque = dict(self.unsealed(turn) or {})
        extras: list[Any] = opaque.pop("calls", [])
        if turn.calls:
            message["tool_calls"] = calls = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": as_text(replayed(c))}}
                for c in turn.calls
            ]
            for call, extra in zip(calls, extras, strict=False):
                call.update({"extra_content": extra} if extra else {})
        return message | opaque


class OpenAIChat(Chat):
    cap_field = "max_completion_tokens"


class Azure(OpenAIChat):
    path = "/openai/v1/chat/completions"

    def headers(self, key: str | None) -> dict[str, str]:
        return {"api-key": key} if key else {}


def _file(file: Attachment) -> Json:
    if file.is_image:
        return {"type": "image_url", "image_url": {"url": file.url}}
    return {"type": "file", "file": {"filename": file.name, "file_data": file.url}}
