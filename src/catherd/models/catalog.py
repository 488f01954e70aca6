"""From a model's name or settings to a model, made once and shared by all runs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from catherd.bus.shared import Shared
from catherd.models.base import Model
from catherd.models.chat import Chat
from catherd.spec.definition import adapter
from catherd.spec.errors import UsageError, unknown
from catherd.spec.models import DeclaredModel, ModelSettings
from catherd.spec.settings import connect

Env = Mapping[str, str]


def _local(settings: ModelSettings, env: Env, folder: Path) -> Model:
    from catherd.models.local import Local

    return Local(settings, folder)


def _openai(settings: ModelSettings, env: Env, folder: Path) -> Model:
    key = settings.api_key or connect("${{ env.OPENAI_API_KEY }}", env)
    url = settings.base_url or env.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
    return Chat(replace(settings, api_key=key, base_url=url), cap_field="max_completion_tokens")


PROVIDERS: dict[str, Callable[[ModelSettings, Env, Path], Model]] = {
    "local": _local,
    "openai": _openai,
    "openai-compatible": lambda settings, env, folder: Chat(settings),
}


class Catalog:
    def __init__(self, declared: Mapping[str, Any], env: Env, folder: Path) -> None:
        self._declared, self._env, self._folder = {"default": "local", **declared}, env, folder
        self._made: dict[str, Model] = {}
        self.shared = Shared()

    def get(self, wanted: str | Model) -> Model:
        """A name under `models`, `provider:name`, or a model itself. Raises UsageError if it cannot be used."""
        if not isinstance(wanted, str):
            return wanted
        if wanted not in self._made:
            if wanted not in self._declared and ":" not in wanted and wanted not in PROVIDERS:
                raise UsageError(unknown("model", wanted, {*self._declared, "local"}))
            try:
                self._made[wanted] = self._make(self._declared.get(wanted, wanted))
            except UsageError as error:
                raise UsageError(f"model '{wanted}': {error}") from None
        return self._made[wanted]

    async def close(self) -> None:
        for model in self._made.values():
            if hasattr(model, "close"):
                await model.close()

    def _make(self, declared: Any) -> Model:
        if hasattr(declared, "complete"):
            return declared  # type: ignore[no-any-return]
        settings: ModelSettings = adapter(DeclaredModel).validate_python(declared)
        keys = ("provider", "name", "base_url", "api_key", "headers", "options")
        settings = replace(settings, **connect({key: getattr(settings, key) for key in keys}, self._env))
        if settings.provider is None or settings.provider not in PROVIDERS:
            raise UsageError(unknown("provider", settings.provider, PROVIDERS))
        return PROVIDERS[settings.provider](settings, self._env, self._folder)
