"""How a team names its models."""

from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any

from pydantic import BeforeValidator
from pydantic.dataclasses import dataclass

from catherd.spec.fields import DECLARED, Amount, Count, Duration, Positive


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Price:
    """The price of a million tokens."""

    input: Amount
    output: Amount
    cached: Amount | None = None


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class ModelSettings:
    provider: str
    name: str | None = None
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    temperature: Amount | None = None
    max_tokens: Positive | None = None
    window: Positive | None = None
    timeout: Duration = 120.0
    retries: Count = 2
    price: Price | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


def model_settings(value: Any) -> Any:
    """Spell out the short form `provider:name`."""
    if not isinstance(value, str):
        return value
    provider, _, name = value.partition(":")
    return {"provider": provider, "name": name or None}


DeclaredModel = Annotated[ModelSettings, BeforeValidator(model_settings, json_schema_input_type=ModelSettings | str)]
