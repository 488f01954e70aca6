"""What connects a team to the outside: models, sources and resources. Only these can read `env`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass

from catherd.spec.errors import UsageError
from catherd.spec.expression import ExpressionError, fill, inside, templates
from catherd.spec.fields import DECLARED, Code, Count, Flag, Listed, Positive
from catherd.spec.text import read_text


@dataclass(frozen=True, config=DECLARED)
class Source:
    """Files that an agent may read. The options settle what a table's own content leaves open."""

    path: Annotated[Sequence[str], Field(min_length=1), Listed]
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header_row: Positive | None = None
    skip_footer: Count | None = None
    sheet: str | None = None
    untrusted: Flag = False


def source_settings(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        value = [value]
    return (
        {"path": [os.fspath(p) if isinstance(p, os.PathLike) else p for p in value]}
        if isinstance(value, list)
        else value
    )


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Resource:
    """A client or a pool, made when the team opens. A context manager is entered, and left on close."""

    make: Code
    args: Mapping[str, Any] = field(default_factory=dict, repr=False)


DeclaredSource = Annotated[Source, BeforeValidator(source_settings, json_schema_input_type=Source | str | list[str])]


def environment(folder: Path) -> dict[str, str]:
    """The process's variables, over the secrets that CATHERD_SECRETS names, over the team's `.env`."""
    saved = _saved(folder / ".env")
    if (env := saved | dict(os.environ)).get("CATHERD_SECRETS"):
        from catherd.spec.secrets import secrets

        return saved | secrets(env, folder) | dict(os.environ)
    return env


def _saved(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    import io

    from dotenv import dotenv_values

    saved = dotenv_values(stream=io.StringIO(read_text(path)))
    return {name: value for name, value in saved.items() if value is not None}


def connect(value: Any, env: Mapping[str, str]) -> Any:
    """Fill in the `${{ env.NAME }}` of a connection setting."""
    try:
        return fill(value, {"env": dict(env)})
    except ExpressionError as error:
        names = {n for _, text in templates(value) for found in inside(text, ("env",)) for n in found.members("env")}
        if missing := sorted(names - env.keys()):
            raise UsageError(f"{', '.join(missing)} is not set; set it in the environment or in .env") from None
        raise UsageError(str(error)) from None
