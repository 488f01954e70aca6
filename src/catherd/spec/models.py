"""How a team names its models, chooses between them, and caches their answers."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from pydantic.dataclasses import dataclass

from catherd.spec.fields import DECLARED, Amount, Condition, Count, Duration, Flag, Listed, Positive

ROUTING = ("input", "agent", "contract", "tokens", "left", "load")


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Price:
    """The price of a million tokens."""

    input: Amount
    output: Amount
    cached: Amount | None = None
    cache_write: Amount | None = None


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Rule:
    """Sends a task to a model. The last rule has no condition."""

    model: str
    when: Condition | None = None


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class ModelSettings:
    """A provider's model, another model with some settings changed, or a choice between models."""

    provider: str | None = None
    use: str | None = None
    cascade: Annotated[Sequence[str], Listed] = ()
    rules: Sequence[Rule] = ()
    name: str | None = None
    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    temperature: Amount | None = None
    max_tokens: Positive | None = None
    window: Positive | None = None
    timeout: Duration | None = None
    retries: Annotated[Count, Field(le=100)] | None = None
    price: Price | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    stream: Flag | None = None
    guided: Flag | None = None
    prompt_cache: Flag | None = None
    fallback: Annotated[Sequence[str], Listed] | None = None
    concurrency: Positive | None = None
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> ModelSettings:
        if len(self.given.keys() & {"provider", "use", "cascade", "rules"}) != 1:
            raise ValueError("give exactly one of `provider`, `use`, `cascade` and `rules`")
        if (self.cascade or self.rules) and len(self.given) > 1:
            raise ValueError("`cascade` and `rules` stand alone; put other settings on the models that they name")
        if self.rules and [rule.when is None for rule in self.rules] != [*[False] * (len(self.rules) - 1), True]:
            raise ValueError("every rule has a `when` but the last, which takes the remaining tasks")
        return self

    @property
    def given(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value not in (None, (), {})}


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Caching:
    """Lets a verified answer serve the same user again."""

    match: Literal["exact", "semantic"] = "exact"
    ttl: Duration = 3600.0
    similarity: Annotated[Amount, Field(le=1)] = 0.9


def model_settings(value: Any) -> Any:
    """Spell out the short form `provider:name`."""
    if not isinstance(value, str):
        return value
    provider, _, name = value.partition(":")
    return {"provider": provider, "name": name or None}


def _caching(value: Any) -> Any:
    return {"match": value} if isinstance(value, str) else {} if value is True else None if value is False else value


DeclaredModel = Annotated[ModelSettings, BeforeValidator(model_settings, json_schema_input_type=ModelSettings | str)]
DeclaredCache = Annotated[
    Caching | None,
    BeforeValidator(_caching, json_schema_input_type=Caching | Literal["exact", "semantic"] | bool | None),
]
