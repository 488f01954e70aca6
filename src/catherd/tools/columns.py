"""The columns that a team's checks name, against the tables as they are now."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from catherd.spec.definition import Definition
from catherd.spec.errors import Fault, unknown

if TYPE_CHECKING:
    from catherd.tools.table import Table


def column_faults(team: Definition, source: str, table: Table) -> Iterator[Fault]:
    for name, contract in team.contracts.items():
        for index, check in enumerate(contract.checks):
            at = ("contracts", name, "checks", index)
            for column in _columns(check.cel or "", source):
                if column not in table.columns:
                    yield Fault(at, unknown(f"column of {source}", column, table.columns))
                elif (stray := table.stray_text(column)) is not None:
                    yield Fault(at, f"'{column}' holds '{stray}', so all of it is text and no number", is_advice=True)


def _columns(cel: str, source: str) -> list[str]:
    """The fields of a loop's rows. A variable that is bound twice may stand for something else, and is passed over."""
    rows = re.findall(rf"\bsources\.{re.escape(source)}\.(?:all|exists|exists_one|filter|map)\(\s*(\w+)\s*,", cel)
    once = [row for row in rows if len(re.findall(rf"\(\s*{row}\s*,", cel)) == 1]
    return sorted({name for row in once for name in re.findall(rf"(?<![\w.'\"]){row}\.(\w+)\b(?!\s*\()", cel)})
