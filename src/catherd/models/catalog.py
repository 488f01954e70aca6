"""From a model's name or settings to a model, made once and shared by all runs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from catherd.bus.shared import Shared
from catherd.models import providers
from catherd.models.base import Model, Reply, Request
from catherd.models.breaker import Breakers
from catherd.models.managed import WINDOW, Chain, Link
from catherd.models.prices import dearest
from catherd.models.secrets import redacted
from catherd.models.throttle import Throttle
from catherd.spec.definition import adapter
from catherd.spec.errors import UsageError, unknown
from catherd.spec.models import DeclaredModel, ModelSettings
from catherd.spec.settings import connect
from catherd.spec.values import digest

_CONNECTING = ("provider", "name", "base_url", "api_key", "headers", "options")
_LIMITING = ("concurrency", "requests_per_minute", "tokens_per_minute")


class Choice:
    """A cascade or rules. The harness chooses for each task; anyone else gets the last model named."""

    def __init__(self, name: str, settings: ModelSettings, models: Mapping[str, Model]) -> None:
        self.name, self.cascade, self.rules, self.models = name, settings.cascade, settings.rules, models
        self._last = models[self.cascade[-1] if self.cascade else self.rules[-1].model]
        self.price = dearest(getattr(model, "price", None) for model in models.values())
        self.max_tokens, self.window = (getattr(self._last, key, None) for key in ("max_tokens", "window"))

    async def complete(self, request: Request) -> Reply:
        return await self._last.complete(request)


class Catalog:
    def __init__(self, declared: Mapping[str, Any], env: Mapping[str, str], folder: Path) -> None:
        self._declared, self._env, self._folder = {"default": "local", **declared}, env, folder
        self._made: dict[str, Model] = {}
        self._links: dict[str, Link] = {}
        self._throttles: dict[str, Throttle] = {}
        self._breakers = Breakers(WINDOW)
        self.shared = Shared()

    def get(self, wanted: str | Model) -> Model:
        """A name under `models`, `provider:name`, or a model itself. Raises UsageError if it cannot be used."""
        return self._made.get(wanted) or self._get(wanted, ()) if isinstance(wanted, str) else wanted

    def identity(self, model: Model) -> str:
        """Changes with anything that could change a model's answers. It holds no secret."""
        if isinstance(model, Choice):
            return digest(repr(model.rules), model.cascade, [self.identity(each) for each in model.models.values()])
        if isinstance(model, Chain):
            return digest([(link.name, _identity(link.settings, self._folder)) for link in model.links])
        return digest(type(model).__qualname__, model.name)

    def load(self) -> dict[str, int]:
        """For each declared model, the calls of this process that are in flight or waiting."""
        return {name: self._links[name].throttle.load if name in self._links else 0 for name in self._declared}

    async def close(self) -> None:
        models = [*self._made.values(), *(link.model for link in self._links.values())]
        for model in {id(model): model for model in models if hasattr(model, "close")}.values():
            await model.close()
        for throttle in self._throttles.values():
            throttle.reset()

    @cached_property
    def _settings(self) -> dict[str, ModelSettings]:
        return {name: _settings(entry) for name, entry in self._declared.items() if not hasattr(entry, "complete")}

    def _get(self, name: str, inside: tuple[str, ...]) -> Model:
        if name not in self._made:
            entry = self._entry(name, inside)
            if not isinstance(entry, ModelSettings):
                self._made[name] = entry
            elif (other := self._used(entry)) and not entry.given.keys() - {"use", "provider"}:
                self._made[name] = self._get(other, (*inside, name))
            elif names := [*entry.cascade, *(rule.model for rule in entry.rules)]:
                self._made[name] = Choice(name, entry, {each: self._get(each, (*inside, name)) for each in names})
            else:
                self._made[name] = Chain(list(self._chain(name, {}).values()))
        return self._made[name]

    def _entry(self, name: str, inside: tuple[str, ...]) -> Any:
        if name in inside:
            raise UsageError(f"these models name each other in a cycle: {' → '.join((*inside, name))}")
        if name in self._declared:
            return self._settings.get(name) or self._declared[name]
        if ":" not in name and name not in providers.PROVIDERS:
            raise UsageError(unknown("model", name, {*self._declared, "local"}))
        # A run can name its model, and `provider:name` must never reach for Python code or the environment.
        if "${{" in name:
            raise UsageError("only an entry under `models` can read `env`")
        return _settings(name)

    def _used(self, settings: ModelSettings) -> str | None:
        """`default: large` is short for `default: {use: large}`."""
        other = str(settings.provider)
        is_name = other in self._declared and other not in providers.PROVIDERS and not settings.name
        return other if is_name else settings.use

    def _chain(self, name: str, found: dict[str, Link]) -> dict[str, Link]:
        """Two models may fall back on each other. Each is tried once."""
        if name not in found:
            found[name] = link = self._link(name, ())
            for other in link.settings.fallback or ():
                self._chain(other, found)
        return found

    def _link(self, name: str, inside: tuple[str, ...]) -> Link:
        if name in self._links:
            return self._links[name]
        entry, model, throttle = self._entry(name, inside), None, None
        if not isinstance(entry, ModelSettings):
            model, entry = entry, ModelSettings(provider="python", name=name, retries=0)
        elif entry.cascade or entry.rules:
            raise UsageError(f"model '{name}' is a choice between models, so `use` and `fallback` cannot name it")
        elif other := self._used(entry):
            base, changes = self._link(other, (*inside, name)), self._connected(name, entry).given
            changes = {key: value for key, value in changes.items() if key not in ("use", "provider")}
            changes |= {key: {**getattr(base.settings, key), **changes.get(key, {})} for key in ("options", "headers")}
            entry = replace(base.settings, **changes)
            model = base.model if base.settings.provider == "python" else None
            throttle = None if changes.keys() & {"name", "base_url", *_LIMITING} else base.throttle
        else:
            entry = self._connected(name, entry)
        try:
            if model is None:
                model = providers.make(entry := providers.completed(entry, self._env), self._folder)
        except UsageError as error:
            raise UsageError(f"model '{name}': {redacted(str(error), entry)}") from None
        if throttle is None:
            # Entries for one model at one address share its breaker, and its limits if they state the same.
            key = digest(entry.provider, entry.base_url, entry.name, [getattr(entry, each) for each in _LIMITING])
            throttle = self._throttles.setdefault(key, Throttle(key, entry, self.shared))
        return self._links.setdefault(name, Link(model, entry, throttle, self._breakers))

    def _connected(self, name: str, settings: ModelSettings) -> ModelSettings:
        try:
            filled = connect({key: getattr(settings, key) for key in _CONNECTING}, self._env)
            return replace(settings, **filled)
        except UsageError as error:
            raise UsageError(f"model '{name}': {error}") from None
        except ValueError:  # pydantic's message would show the value, which may be a key
            raise UsageError(f"model '{name}': an expression in its settings does not give text") from None


def _settings(declared: Any) -> ModelSettings:
    return adapter(DeclaredModel).validate_python(declared)  # type: ignore[no-any-return]


def _identity(settings: ModelSettings, folder: Path) -> list[Any]:
    weights = folder / Path(settings.name or "").expanduser()
    stamp = weights.stat().st_mtime_ns if settings.provider == "local" and weights.is_file() else None
    shaping = (settings.temperature, settings.max_tokens, settings.window, settings.guided, dict(settings.options))
    return [settings.provider, (settings.base_url or "").partition("?")[0].rpartition("@")[2], stamp, *shaping]
