"""Which fields of a contract's output are watched for drift."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass

from catherd.spec.fields import DECLARED, Duration, Listed

DAY = 86_400.0


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Watch:
    """Compares the outputs of the last `period` with those of the `baseline` before it."""

    fields: Annotated[Sequence[str], Listed]
    period: Duration = DAY
    baseline: Duration = 7 * DAY
    alpha: Annotated[float, Field(gt=0, lt=1)] = 0.01  # the chance of an alert when nothing has shifted
    least: Annotated[float, Field(ge=0, le=1)] = 0.05  # the smallest change of a share that is worth an alert


def _spelled_out(value: Any) -> Any:
    return {"fields": value} if isinstance(value, str | list | tuple) else value


DeclaredWatch = Annotated[Watch, BeforeValidator(_spelled_out, json_schema_input_type=Watch | str | list[str])]
