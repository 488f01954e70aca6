"""The embedded model: llama.cpp in this process, with every reply held to a grammar."""

import asyncio
import importlib.util
import os
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from catherd.models import weights
from catherd.models.base import Conversation, ModelError, Prompt, Reply, Request, ToolCall, ToolResult, Turn
from catherd.models.chat import Chat
from catherd.models.grammar import grammar
from catherd.spec.errors import UsageError, describe
from catherd.spec.models import ModelSettings, Price
from catherd.spec.schema import Json
from catherd.spec.threads import in_thread
from catherd.spec.values import decode, encode

DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WINDOW = 8192
MAX_TOKENS = 768
SLOTS = 2


class Local:
    def __init__(self, settings: ModelSettings, folder: Path) -> None:
        if not importlib.util.find_spec("xllamacpp"):
            raise UsageError(
                "the embedded model needs the `local` extra (pip install '.[local]' in catherd's folder); "
                "or name another model under `models` or with --model"
            )
        self.name = settings.name or DEFAULT
        self.price = settings.price or Price(input=0, output=0)
        self.max_tokens, self.window = settings.max_tokens or MAX_TOKENS, settings.window or WINDOW
        self._settings, self._origin = settings, weights.origin(self.name, folder)
        self._starting: asyncio.Future[Chat] | None = None

    async def prepare(self) -> Chat:
        """Fetch and load the weights. The first time takes minutes, which are not the task's own work."""
        if self._starting is None or (self._starting.done() and self._starting.exception()):
            self._starting = in_thread(self._start)
        return await asyncio.shield(self._starting)

    async def complete(self, request: Request) -> Reply:
        chat, talk, moves = await self.prepare(), request.conversation, request.moves()
        messages = [{"role": "system", "content": _system(talk)}, *talk.rendered(self, _message)]
        reply = await chat.send({"messages": messages, "grammar": grammar(moves)}, request.max_tokens)
        name, _, arguments = reply.text.partition("(")
        try:
            call = ToolCall(name, decode(arguments.removesuffix(")")))
        except msgspec.DecodeError:
            return reply
        return msgspec.structs.replace(reply, text="", calls=[call])

    async def close(self) -> None:
        starting, self._starting = self._starting, None
        if starting and starting.done() and not starting.exception():
            await starting.result().close()
            del self._server

    def _start(self) -> Chat:
        import xllamacpp

        key, params = secrets.token_urlsafe(24), xllamacpp.CommonParams()
        try:
            params.model.path = str(weights.fetch(self._origin))
            params.n_ctx, params.n_parallel, params.kv_unified = self.window, SLOTS, True
            params.cpuparams.n_threads = params.cpuparams_batch.n_threads = _cores()
            params.verbosity, params.ui, params.warmup, params.cache_ram_mib = -1, False, False, 2048
            params.api_keys = [key]  # the server opens a loopback port, which other users could reach
            self._server = xllamacpp.Server(params)
        except Exception as error:
            raise ModelError(f"cannot load {self.name}: {describe(error)}") from None
        settings = self._settings
        url, temperature = f"{self._server.listening_address}/v1", settings.temperature or 0.0
        timeout = settings.timeout or 900.0  # a processor is slow, and the task's own limit still holds
        return Chat(
            replace(settings, name=self.name, base_url=url, api_key=key, temperature=temperature, timeout=timeout)
        )


def _cores() -> int:
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return available if available <= 4 else min(available // 2, 16)


def _system(talk: Conversation) -> str:
    """Many small models' templates drop `tools`, so they are described in the prompt, and briefly."""
    lines = [
        f"{o.name}({_sketch(o.parameters, o.parameters)}): {o.description}"
        for o in talk.tools
        if o.name != "read_result"
    ]
    return f"{talk.system}\n\nReply with one call:\n" + "\n".join(lines)


def _sketch(node: Any, root: Json, depth: int = 0) -> str:
    if not isinstance(node, dict) or depth > 4:
        return "any"
    if "$ref" in node:
        return _sketch(root.get("$defs", {}).get(node["$ref"].rpartition("/")[2]), root, depth + 1)
    if branches := node.get("anyOf") or node.get("oneOf"):
        return "|".join(_sketch(branch, root, depth + 1) for branch in branches if branch != {"type": "null"})
    if "properties" in node:
        fields = {name: inner for name, inner in node["properties"].items() if not name.startswith("_")}
        return (
            "{"
            + ", ".join(f'"{name}": {_sketch(inner, root, depth + 1)}{_note(inner)}' for name, inner in fields.items())
            + "}"
        )
    if "items" in node:
        return f"[{_sketch(node['items'], root, depth + 1)}]"
    return (
        "|".join(encode(value).decode() for value in node["enum"]) if "enum" in node else str(node.get("type", "any"))
    )


def _note(node: Any) -> str:
    return f" ({node['description']})" if isinstance(node, dict) and "description" in node else ""


def _message(turn: Turn) -> dict[str, str]:
    if isinstance(turn, Prompt | ToolResult):
        text = turn.text if isinstance(turn, Prompt) else f"Result of {turn.name}: {turn.text}"
        # Without this, a small model makes the same call again, or gives its answer as a reason to decline.
        text += "\nIf that is enough, call final_answer." if isinstance(turn, ToolResult) and turn.ok else ""
        # The server reads control tokens out of plain text, which would let a document speak as the system.
        return {"role": "user", "content": text.replace("<|", "<\u200b|")}
    calls = "".join(
        f"{call.name}({msgspec.json.format(encode(call.arguments), indent=0).decode()})" for call in turn.calls
    )
    return {"role": "assistant", "content": (calls or turn.text).replace("<|", "<\u200b|")}
