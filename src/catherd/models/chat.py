"""OpenAI's Chat Completions, and the many servers that imitate it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from catherd.models.base import ModelError, Prompt, Reply, Request, ToolCall, ToolResult, Turn
from catherd.models.http import Endpoint
from catherd.spec.errors import UsageError
from catherd.spec.models import ModelSettings
from catherd.spec.values import brief, decode, encode


class Chat:
    def __init__(self, settings: ModelSettings, cap_field: str = "max_tokens") -> None:
        if not settings.base_url or not settings.name:
            raise UsageError(f"provider '{settings.provider}' needs `base_url` and `name`")
        self.name, self.price = settings.name, settings.price
        self.max_tokens, self.window = settings.max_tokens, settings.window
        self._cap_field = cap_field
        temperature = {} if settings.temperature is None else {"temperature": settings.temperature}
        self._fixed = {"model": settings.name, **temperature, **settings.options}
        key = {"authorization": f"Bearer {settings.api_key.strip()}"} if settings.api_key else {}
        base, _, query = settings.base_url.partition("?")
        url = base.rstrip("/").removesuffix("/chat/completions") + "/chat/completions" + (query and f"?{query}")
        self._endpoint = Endpoint(
            url,
            {**key, **settings.headers},
            timeout=settings.timeout or 120,
            retries=2 if settings.retries is None else settings.retries,
        )

    async def complete(self, request: Request) -> Reply:
        talk = request.conversation
        tools = [{"type": "function", "function": offer} for offer in talk.tools]
        turns = talk.rendered(self, lambda turn: msgspec.Raw(encode(self._message(turn))))
        messages = [{"role": "system", "content": talk.system}, *turns]
        return await self.send({"messages": messages, **({"tools": tools} if tools else {})}, request.max_tokens)

    async def send(self, body: Mapping[str, Any], max_tokens: int | None) -> Reply:
        cap = {self._cap_field: max_tokens} if max_tokens else {}
        return await self._endpoint.post(encode({**self._fixed, **body, **cap}), _reply)

    async def close(self) -> None:
        await self._endpoint.close()

    def _message(self, turn: Turn) -> dict[str, Any]:
        if isinstance(turn, Prompt):
            return {"role": "user", "content": turn.text}
        if isinstance(turn, ToolResult):
            return {"role": "tool", "tool_call_id": turn.id, "content": turn.text}
        message: dict[str, Any] = {"role": "assistant", "content": turn.text or (None if turn.calls else "(empty)")}
        if turn.calls:
            message["tool_calls"] = [_call(call) for call in turn.calls]
        return message | turn.opaque if turn.opaque and turn.model == self.name else message


def _call(call: ToolCall) -> dict[str, Any]:
    # Servers parse replayed arguments, and refuse the whole request if they are not an object.
    arguments = encode(call.arguments if isinstance(call.arguments, dict) else {}).decode()
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _reply(payload: dict[str, Any]) -> Reply:
    try:
        choice = payload["choices"][0]
        message, usage = choice["message"], payload.get("usage") or {}
        text = message.get("content") or message.get("refusal") or ""
        return Reply(
            text=text if isinstance(text, str) else "".join(part.get("text") or "" for part in text),
            calls=[
                ToolCall(
                    str(call["function"]["name"]),
                    arguments(call["function"].get("arguments")),
                    str(call.get("id") or ""),
                )
                for call in message.get("tool_calls") or ()
            ],
            cut=choice.get("finish_reason") == "length",
            input_tokens=max(0, int(usage.get("prompt_tokens") or 0)),
            output_tokens=max(0, int(usage.get("completion_tokens") or 0)),
            cached_tokens=max(0, int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)),
            opaque={key: message[key] for key in ("reasoning_content", "reasoning") if message.get(key)} or None,
        )
    except (LookupError, TypeError, AttributeError, ValueError):
        raise ModelError(f"not a chat completion: {brief(payload, 5000)}", transient=True) from None


def arguments(sent: Any) -> Any:
    """Read a call's arguments where their meaning is plain. The gate refuses whatever stays text."""
    for _ in range(2):  # some models encode them twice
        if isinstance(sent, str):
            try:
                sent = decode(sent.strip() or "null")
            except (msgspec.DecodeError, RecursionError):
                break
    return {} if sent is None else sent
