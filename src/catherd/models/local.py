"""The embedded model: llama.cpp in this process, with every reply held to a grammar."""

import asyncio
import importlib.util
import os
import secrets
from dataclasses import replace
from pathlib import Path

from catherd.models import weights
from catherd.models.base import ModelError, Prompt, Reply, Request
from catherd.models.chat import Chat
from catherd.models.guided import Guided
from catherd.spec.errors import UsageError, describe
from catherd.spec.models import ModelSettings
from catherd.spec.threads import in_thread

DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WINDOW = 8192
MAX_TOKENS = 768
SLOTS = 2
TINY = 700_000_000  # bytes of weights, below which a model rambles when it may answer in words


class Local:
    def __init__(self, settings: ModelSettings, folder: Path) -> None:
        if not importlib.util.find_spec("xllamacpp"):
            raise UsageError(
                "the embedded model needs the `local` extra (pip install '.[local]' in catherd's folder); "
                "or name another model under `models` or with --model"
            )
        self.name = settings.name or DEFAULT
        self.max_tokens, self.window = settings.max_tokens or MAX_TOKENS, settings.window or WINDOW
        self._settings, self._origin = settings, weights.origin(self.name, folder)
        self._starting: asyncio.Future[Guided] | None = None

    async def prepare(self) -> Guided:
        """Fetch and load the weights. The first time takes minutes, which are not the task's own work."""
        if self._starting is None or (self._starting.done() and self._starting.exception()):
            self._starting = in_thread(self._start)
        return await asyncio.shield(self._starting)

    async def complete(self, request: Request) -> Reply:
        if any(isinstance(turn, Prompt) and turn.files for turn in request.conversation.turns):
            raise ModelError("the embedded model takes no images or PDFs", bad_request=True)
        return await (await self.prepare()).complete(request)

    async def close(self) -> None:
        starting, self._starting = self._starting, None
        if starting and starting.done() and not starting.exception():
            await starting.result().close()
            del self._server

    def _start(self) -> Guided:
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
        inner = replace(settings, name=self.name, base_url=url, api_key=key, temperature=temperature, timeout=timeout)
        return Guided(Chat(inner), is_tiny=os.path.getsize(params.model.path) < TINY)


def _cores() -> int:
    available = os.process_cpu_count() or 1
    return available if available <= 4 else min(available // 2, 16)
