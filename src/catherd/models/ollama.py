"""Ollama's own API. Its imitation of OpenAI's cannot set the window, and drops the start of a long prompt silently."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from catherd.models.base import Delta, ModelError, Offer, Prompt, Reply, Request, ToolCall, ToolResult, Turn
from catherd.models.schemas import for_ollama
from catherd.models.wire import Gatherer, Wire, arguments, raw, replayed, tokens
from catherd.spec.models import ModelSettings
from catherd.spec.schema import Json
from catherd.spec.values import as_text

WINDOW = 16_384
_BESIDE_OPTIONS = ("think", "keep_alive")


class _Lines(Gatherer):
    def __init__(self) -> None:
        self._last: Json = {}
        self._texts: dict[str, list[str]] = {"content": [], "thinking": []}
        self._calls: list[Json] = []

    def add(self, event: Json) -> Iterator[Delta]:
        message = event.get("message") or {}
        self._last, self.is_whole = event, bool(event.get("done"))
        for key, texts in self._texts.items():
            texts.append(text := "" + (message.get(key) or ""))
            yield Delta("text" if key == "content" else "thinking", text)
        for call in message.get("tool_calls") or ():
            self._calls.append(call)
            yield Delta("arguments", as_text(call["function"].get("arguments") or {}), call["function"]["name"])

    def payload(self) -> Json:
        texts = {key: "".join(parts) for key, parts in self._texts.items()}
        return self._last | {"message": {**texts, "tool_calls": self._calls}}


class Ollama(Wire):
    path, gatherer = "/api/chat", _Lines

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(replace(settings, base_url=str(settings.base_url).rstrip("/").removesuffix("/v1")))
        self.window = settings.window or settings.options.get("num_ctx") or WINDOW

    def body(self, request: Request, stream: bool) -> Json:
        talk, options = request.conversation, {**self.temperature, **self.settings.options, "num_ctx": self.window}
        beside = {key: options.pop(key) for key in _BESIDE_OPTIONS if key in options}
        if request.max_tokens:
            options["num_predict"] = request.max_tokens
        turns = talk.rendered(self, lambda turn: raw(self._message(turn)))
        messages = [{"role": "system", "content": talk.system}, *turns]
        whole = {"truncate": False, "shift": False}  # too long a prompt is then an error
        return {"messages": messages, **self.tools(request), "options": options, "stream": stream, **whole, **beside}

    async def complete(self, request: Request, extra: Mapping[str, Any] | None = None) -> Reply:
        try:
            return await super().complete(request, extra)
        except ModelError as error:
            if "context length" not in error.message:
                raise
            raise ModelError(f"{error.message}; the model's `window` is {self.window}", bad_request=True) from None

    def offer(self, offer: Offer, schema: Json) -> Json:
        function = {"name": offer.name, "description": offer.description, "parameters": for_ollama(schema)}
        return {"type": "function", "function": function}

    def read(self, payload: Json) -> Reply:
        message = payload["message"]
        return Reply(
            text="" + (message.get("content") or ""),
            calls=[
                ToolCall(str(c["function"]["name"]), arguments(c["function"].get("arguments")), str(c.get("id") or ""))
                for c in message.get("tool_calls") or ()
            ],
            # A reply that Ollama gives up on, as when the window fills, is not marked done.
            cut=payload.get("done_reason") == "length" or payload.get("done") is False,
            input_tokens=tokens(payload.get("prompt_eval_count")),
            output_tokens=tokens(payload.get("eval_count")),
            opaque=self.sealed(message.get("thinking")),
        )

    def _message(self, turn: Turn) -> Json:
        if isinstance(turn, Prompt):
            if any(not file.is_image for file in turn.files):
                raise ModelError("Ollama takes images, but no PDFs", bad_request=True)
            images = {"images": [file.data for file in turn.files]} if turn.files else {}
            return {"role": "user", "content": turn.text, **images}
        if isinstance(turn, ToolResult):
            return {"role": "tool", "tool_name": turn.name, "tool_call_id": turn.id, "content": turn.text}
        calls = [{"id": call.id, "function": {"name": call.name, "arguments": replayed(call)}} for call in turn.calls]
        more = {"tool_calls": calls, "thinking": self.unsealed(turn)}
        return {"role": "assistant", "content": turn.text, **{key: value for key, value in more.items() if value}}
