"""OpenAI's Responses API, used without any state on OpenAI's side."""

from collections.abc import Iterator

from catherd.models.base import Attachment, Delta, Offer, Prompt, Reply, Request, ToolCall, ToolResult, Turn
from catherd.models.http import refusal
from catherd.models.wire import Gatherer, Wire, arguments, declined, joined, raw, replayed, tokens
from catherd.spec.schema import Json
from catherd.spec.values import as_text

SMALLEST_CAP = 16
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class _Items(Gatherer):
    def __init__(self) -> None:
        self._response: Json = {}
        self._done: list[Json] = []
        self._tools: dict[object, str] = {}

    def add(self, event: Json) -> Iterator[Delta]:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            yield Delta("text", event["delta"])
        elif kind == "response.function_call_arguments.delta":
            yield Delta("arguments", event["delta"], self._tools.get(event.get("item_id"), ""))
        elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            yield Delta("thinking", event["delta"])
        elif kind == "response.output_item.added":
            self._tools[event["item"].get("id")] = event["item"].get("name") or ""
        elif kind == "response.output_item.done":
            self._done.append(event["item"])  # only here is the encrypted reasoning sure to be whole
        elif kind in _ENDS:
            self._response, self.is_whole = dict(event["response"]), True

    def payload(self) -> Json:
        return self._response | {"output": max(self._done, self._response.get("output") or [], key=len)}


class Responses(Wire):
    path, gatherer = "/responses", _Items

    def body(self, request: Request, stream: bool) -> Json:
        talk = request.conversation
        turns = talk.rendered(self, lambda turn: [raw(item) for item in self._items(turn)])
        body = {"instructions": talk.system, "input": [item for turn in turns for item in turn], **self.tools(request)}
        if request.max_tokens:
            body["max_output_tokens"] = max(request.max_tokens, SMALLEST_CAP)
        return {"store": False, **self.temperature, **self.settings.options, **body, "stream": stream}

    def offer(self, offer: Offer, schema: Json) -> Json:
        # Left unsaid, strictness would make every optional field required.
        named = {"name": offer.name, "description": offer.description}
        return {"type": "function", **named, "parameters": schema, "strict": False}

    def read(self, payload: Json) -> Reply:
        if payload.get("error") or payload.get("status") in ("failed", "cancelled"):
            raise refusal(200, {"error": payload.get("error") or f"the response {payload['status']}"}, {})
        output, usage = payload["output"], payload.get("usage") or {}
        details = usage.get("input_tokens_details") or {}
        messages = [item for item in output if item["type"] == "message"]
        parts = [part for message in messages for part in message.get("content") or ()]
        reply = Reply(
            text=joined(parts),
            calls=[
                ToolCall(str(item["name"]), arguments(item.get("arguments")), str(item.get("call_id") or ""))
                for item in output
                if item["type"] == "function_call"
            ],
            cut=payload.get("status") == "incomplete",
            input_tokens=tokens(usage.get("input_tokens")),
            output_tokens=tokens(usage.get("output_tokens")),
            cached_tokens=tokens(details.get("cached_tokens")),
            cache_write_tokens=tokens(details.get("cache_write_tokens")),
        )
        refused = "".join(part.get("refusal") or "" for part in parts)
        if refused or (payload.get("incomplete_details") or {}).get("reason") == "content_filter":
            reply.calls, reply.cut = declined(refused or "content_filter"), False
        elif not reply.cut and (messages or reply.calls):  # reasoning with nothing after it is refused when sent back
            thoughts = [item for item in output if item["type"] == "reasoning"]
            # Nothing is stored, so reasoning can be sent back only if it carries its content.
            is_whole = all(item.get("encrypted_content") or item.get("content") for item in thoughts)
            if is_whole and (thoughts or any(message.get("phase") for message in messages)):
                reply.opaque = self.sealed(output)
        return reply

    def _items(self, turn: Turn) -> list[Json]:
        if isinstance(turn, Prompt):
            parts = turn.files and [*map(_file, turn.files), {"type": "input_text", "text": turn.text}]
            return [{"role": "user", "content": parts or turn.text}]
        if isinstance(turn, ToolResult):
            return [{"type": "function_call_output", "call_id": turn.id, "output": turn.text}]
        calls = [
            {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": as_text(replayed(call))}
            for call in turn.calls
        ]
        if output := self.unsealed(turn):
            ours = iter(calls)  # their ids may have been put right
            return [item | next(ours) if item["type"] == "function_call" else item for item in output] + list(ours)
        return [{"role": "assistant", "content": turn.text}, *calls] if turn.text else calls


def _file(file: Attachment) -> Json:
    if file.is_image:
        return {"type": "input_image", "image_url": file.url, "detail": "auto"}
    return {"type": "input_file", "filename": file.name, "file_data": file.url}
