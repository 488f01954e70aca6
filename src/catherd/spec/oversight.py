"""How people are told that they are needed, and what agents learn from them."""

from collections.abc import Sequence
from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import model_validator
from pydantic.dataclasses import dataclass

from catherd.spec.fields import DECLARED, Listed

Level = Literal["alert", "pause", "takeover"]


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Channel:
    """Where notices go. It is a connection: it can read `env`, and is never stored."""

    webhook: str | None = field(default=None, repr=False)
    secret: str | None = field(default=None, repr=False)
    slack: str | None = field(default=None, repr=False)
    email: Annotated[Sequence[str], Listed] = ()
    smtp: str | None = field(default=None, repr=False)
    sender: str | None = None
    on: Annotated[Sequence[Level], Listed] = ("alert", "pause", "takeover")

    @model_validator(mode="after")
    def _one_way(self) -> Channel:
        if sum(map(bool, (self.webhook, self.slack, self.email))) != 1:
            raise ValueError("give exactly one of `webhook`, `slack` and `email`")
        if self.email and not (self.smtp and self.sender):
            raise ValueError("`email` needs `smtp` and `sender`")
        for url, schemes in (
            (self.webhook or self.slack, ("https://", "http://")),
            (self.smtp, ("smtp://", "smtps://")),
        ):
            if url and not url.startswith((*schemes, "${{")):
                raise ValueError(f"the address should start with {' or '.join(schemes)}")
        return self


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Example:
    """An input with its right output, shown to the model that handles the contract."""

    input: Any
    output: Any
