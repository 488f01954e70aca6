"""The clients and pools that a team's tools are given."""

import asyncio
import inspect
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from catherd.spec.errors import UsageError, describe
from catherd.spec.settings import Resource, connect
from catherd.tools.workshop import Workshop


class Resources:
    """Made when the first run needs them, so that reading the store connects to nothing."""

    def __init__(self, declared: Mapping[str, Any], env: Mapping[str, str], folder: Path) -> None:
        self._declared, self.env = declared, env
        self._made: dict[str, Any] = {}
        self._stack, self._lock = AsyncExitStack(), asyncio.Lock()
        self.workshop = Workshop(folder, env)
        self._stack.push_async_callback(self.workshop.close)

    async def open(self) -> Mapping[str, Any]:
        if len(self._made) < len(self._declared):
            async with self._lock:
                for name in [name for name in self._declared if name not in self._made]:
                    try:
                        self._made[name] = await self._make(self._declared[name])
                    except Exception as error:
                        reason = error if isinstance(error, UsageError) else describe(error)
                        raise UsageError(f"cannot make the resource '{name}': {reason}") from error
        return self._made

    async def close(self) -> None:
        await self._stack.aclose()

    async def _make(self, declared: Any) -> Any:
        if not isinstance(declared, Resource):
            return declared
        made = declared.make(**connect(dict(declared.args), self.env))
        if hasattr(made, "__aenter__"):
            return await self._stack.enter_async_context(made)
        made = await made if inspect.isawaitable(made) else made
        return self._stack.enter_context(made) if hasattr(made, "__enter__") else made
