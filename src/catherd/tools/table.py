"""A source as a table in DuckDB. Column names match in any letter case, and numbers are never guessed."""

import csv
import re
import tempfile
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb

from catherd.spec.errors import UsageError, unknown
from catherd.spec.settings import Source
from catherd.spec.values import as_text, decode, lenient
from catherd.tools.grid import Grid, cell_text
from catherd.tools.numbers import as_number

MAX_ROWS = 100_000  # for handing rows over one by one; totals have no limit
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}
_NUMERIC = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*")
_SPACE = " \t\n\u00a0\u202f\u3000\u200b\ufeff"


def column_name(name: str) -> str:
    """`Order ID`, `order_id` and `ORDER-ID` are one column."""
    return re.sub(r"[\s_-]+", "_", name.strip(_SPACE)).lower()


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Table:
    """Held as the table `t`. Text stays as it was written; `_numbers` has the SQL that reads a column as numbers."""

    def __init__(self, paths: Mapping[str, Path], source: Source, export: Path | None = None) -> None:
        self._db = duckdb.connect(config=_SETTINGS)
        self._db.execute("SET enable_progress_bar = false")
        self._decimal, self._separator = source.decimal, ""
        self._counts: dict[str, dict[str, int]] = {}
        self._numbers: dict[str, str | UsageError] = {}
        for label, path in paths.items():
            try:
                self._load(path, source)
            except (UsageError, duckdb.Error, OSError) as error:
                reason = str(error).partition("\n")[0].replace(str(path), label)
                raise UsageError(f"cannot read {label} as a table: {reason}") from None
        self._types: dict[str, str] = {name: kind for name, kind, *_ in self._query("DESCRIBE t")}
        self.columns = list(self._types)
        if export:  # as Parquet, for the `sql` tool
            fields = ", ".join(f"{self._value(column)} AS {_quoted(column)}" for column in self.columns)
            self._db.sql(f"SELECT {fields} FROM t").write_parquet(str(export))
        self._db.execute("SET enable_external_access = false")
        self.size: int = self._query("SELECT count(*) FROM t")[0][0]

    @property
    def numeric(self) -> list[str]:
        return [column for column in self.columns if isinstance(self._number(column), str)]

    def stray_text(self, column: str) -> str | None:
        """A cell that keeps a column from being numbers, where most of its cells are."""
        name = _quoted(column)
        if self._types[column] != "VARCHAR" or isinstance(self._number(column), str):
            return None
        is_text = f"TRY_CAST({name} AS DOUBLE) IS NULL"
        sql = (
            f"SELECT min({name}) FILTER ({is_text}) FROM t HAVING count({name}) > 2 * count({name}) FILTER ({is_text})"
        )
        return next((cell[:40] for (cell,) in self._query(sql) if cell), None)

    def count_by(self, column: str) -> dict[str, int]:
        if column not in self._counts:
            groups = self._query(
                f"SELECT {self._group(self._column(column))}, count(*) FROM t GROUP BY 1 ORDER BY 2 DESC, 1"
            )
            self._counts[column] = {"" if key is None else as_text(_json(key)): count for key, count in groups}
        return self._counts[column]

    def sum(self, column: str) -> Any:
        return _json(self._query(f"SELECT coalesce(sum({self._measure(column)}), 0) FROM t")[0][0])

    def pluck(self, column: str) -> list[Any]:
        return [_json(value) for (value,) in self._query(f"SELECT {self._value(self._column(column))} FROM t")]

    def rows(self) -> list[dict[str, Any]]:
        if self.size > MAX_ROWS:
            raise UsageError(f"the table has over {MAX_ROWS:,} rows; use count_by, sum, pluck or size on it")
        rows = self._query(f"SELECT {', '.join(map(self._value, self.columns))} FROM t")
        return [dict(zip(self.columns, map(_json, row), strict=True)) for row in rows]

    def passages(self, label: str) -> Iterator[tuple[str, str]]:
        for row in self._query("SELECT * FROM t"):
            yield label, " | ".join(str(cell) for cell in row if cell is not None)

    def aggregate(self, group_by: str | None, measure: str, where: Mapping[str, Any], limit: int) -> dict[str, Any]:
        measures = {"count": "count(*)"}
        if asked := re.fullmatch(r"(sum|mean)\((.+)\)", measure):
            measures[asked[1]] = f"{asked[1]}({self._measure(asked[2])})"
        elif measure != "count":
            raise UsageError("`measure` is count, sum(column) or mean(column)")
        key = self._column(group_by) if group_by else None
        fields = {f"{key}_value" if key in measures else key: self._group(key)} | measures if key else measures
        tests = [self._equals(self._column(name), value) for name, value in where.items()]
        order = f"GROUP BY 1 ORDER BY {len(fields)} DESC, 1" if key else ""
        rows = self._query(
            f"SELECT {', '.join(fields.values())}, count(*) OVER (), sum(count(*)) OVER () FROM t"
            f" WHERE {' AND '.join(sql for sql, _ in tests) or 'true'} {order} LIMIT ?",
            *(value for _, value in tests),
            limit,
        )
        groups, count = rows[0][-2:] if rows else (0, 0)
        return {
            "rows": [dict(zip(fields, map(_json, row), strict=False)) for row in rows],
            "groups": groups,
            "count": count,
        }

    def _query(self, sql: str, *parameters: Any) -> list[tuple[Any, ...]]:
        with self._db.cursor() as cursor:
            return cursor.execute(sql, parameters).fetchall()

    def _column(self, name: str) -> str:
        if column_name(name) not in self._types:
            raise UsageError(unknown("column", name, self.columns))
        return column_name(name)

    def _number(self, column: str) -> str | UsageError:
        if column not in self._numbers:
            try:
                name, is_typed = _quoted(column), _NUMERIC.fullmatch(self._types[column])
                self._numbers[column] = (
                    name if is_typed else as_number(self._query, name, self._decimal, self._separator)
                )
            except UsageError as error:
                self._numbers[column] = error
        return self._numbers[column]

    def _measure(self, name: str) -> str:
        if isinstance(number := self._number(self._column(name)), UsageError):
            raise UsageError(f"column '{name}' {number}")
        return number

    def _value(self, column: str) -> str:
        """A column of numbers gives numbers, and any other its text."""
        return number if isinstance(number := self._number(column), str) else _quoted(column)

    def _group(self, column: str) -> str:
        """Versions 3.1 and 3.10 are one number, and must stay two groups."""
        value, text = self._value(column), _quoted(column)
        is_faithful = (
            value == text or self._query(f"SELECT count(DISTINCT {value}) = count(DISTINCT {text}) FROM t")[0][0]
        )
        return value if is_faithful else text

    def _equals(self, column: str, value: Any) -> tuple[str, Any]:
        text = cell_text(value) or None
        if isinstance(number := self._number(column), str) and re.fullmatch(r"-?\d+(\.\d+)?", text or ""):
            return f"{number} = CAST(? AS DECIMAL(38, 12))", text
        return f"CAST({_quoted(column)} AS VARCHAR) IS NOT DISTINCT FROM ?", text

    def _load(self, path: Path, source: Source) -> None:
        with tempfile.TemporaryDirectory(prefix="catherd-") as scratch:
            # DuckDB reads a path as a pattern, and guesses at a CSV file's layout, so it gets a plain copy.
            copy = Path(scratch, "table")
            if path.suffix.lower() == ".parquet":
                pattern = re.sub(r"[\[*?]", r"[\g<0>]", str(path))
                self._db.execute(
                    "CREATE OR REPLACE TEMP TABLE part AS FROM read_parquet(?, hive_partitioning = false)", [pattern]
                )
                header = [row[0] for row in self._db.execute("DESCRIBE part").fetchall()]
                cells = list(map(_quoted, header))
            else:
                header = self._copy(Grid(path, source), copy)
                cells = [f"nullif(trim(c{at}, '{_SPACE}'), '')" for at in range(len(header))]
                self._db.execute(
                    "CREATE OR REPLACE TEMP TABLE part AS FROM read_csv(?, columns = ?, header = false,"
                    " auto_detect = false, delim = ',', quote = '\"', escape = '\"', new_line = '\\n',"
                    " max_line_size = 32000000, buffer_size = 32000000)",
                    [str(copy), {f"c{at}": "VARCHAR" for at in range(len(header))}],
                )
        self._append(header, cells)

    def _copy(self, grid: Grid, target: Path) -> list[str]:
        self._separator = grid.separator
        with target.open("w", encoding="utf-8", newline="", errors="replace") as file:
            csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(grid.rows)
        return grid.header

    def _append(self, header: list[str], cells: list[str]) -> None:
        columns: dict[str, str] = {}
        for at, (name, cell) in enumerate(zip(map(column_name, header), cells, strict=True), 1):
            if name in columns:
                raise UsageError(f"two columns are called '{name}'; rename one")
            if name or self._db.execute(f"SELECT count({cell}) FROM part").fetchall() != [(0,)]:
                columns[name or f"column_{at}"] = cell
        select = "SELECT " + ", ".join(f"{cell} AS {_quoted(name)}" for name, cell in columns.items()) + " FROM part"
        earlier = {name for (name,) in self._query("SELECT column_name FROM duckdb_columns WHERE table_name = 't'")}
        if earlier and earlier != columns.keys():
            differing = ", ".join(sorted(earlier ^ columns.keys()))
            raise UsageError(f"its columns differ from those of the source's other files in {differing}")
        self._db.execute(f"INSERT INTO t BY NAME {select}" if earlier else f"CREATE TABLE t AS {select}")
        self._db.execute("DROP TABLE part")


def _json(value: Any) -> Any:
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return value if value is None or isinstance(value, str | int) else decode(lenient(value))
