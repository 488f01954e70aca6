"""Named queries. The team writes the SQL, and a model supplies only values."""

import json
import re
import sqlite3
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from catherd.spec.errors import NotDone, UsageError, describe, unknown
from catherd.spec.schema import Schema
from catherd.spec.threads import in_thread
from catherd.spec.tool import Tool, ToolContext
from catherd.spec.toolkinds import Query
from catherd.spec.values import as_text
from catherd.tools.declared import configured
from catherd.tools.sql_worker import as_json

_POSTGRES = ("postgresql://", "postgres://")
# Text in which a colon is no parameter, and then a parameter or the end of a statement.
_TOKEN = re.compile(
    r"""\b[eE]'(?:[^'\\]|\\.|'')*'|'[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/|\$(?P<tag>[^\W\d]\w*|)\$.*?\$(?P=tag)\$"""
    r"|::|(?<!\w):(?P<name>[^\W\d]\w*)|(?P<end>;)",
    re.DOTALL,
)
_VALUE = {"type": ["string", "number", "boolean", "null"]}
# JSON has no such types, so PostgreSQL reads them from text, as it would from a literal.
_AS_TEXT = ("date", "time", "timetz", "timestamp", "timestamptz", "interval")


def parameters(sql: str) -> list[str]:
    return list(dict.fromkeys(found["name"] for found in _TOKEN.finditer(sql) if found["name"]))


def numbered(sql: str, sign: str) -> str:
    names = parameters(sql)
    return _TOKEN.sub(lambda found: f"{sign}{names.index(found['name']) + 1}" if found["name"] else found[0], sql)


def tools(name: str, declared: Query, folder: Path) -> list[Tool]:
    sql, names = declared.sql, parameters(declared.sql)
    end = next((found.end() for found in _TOKEN.finditer(sql) if found["end"]), len(sql))
    if re.sub(r"--[^\n]*|/\*.*?\*/|[;\s]", "", sql[end:], flags=re.DOTALL):
        raise ValueError("`sql` holds one statement")
    schema = declared.input or Schema(
        {"type": "object", "properties": dict.fromkeys(names, _VALUE), "required": names, "additionalProperties": False}
    )
    fields = schema.json.get("properties", {})
    for each in (each for each in names if each not in fields):
        raise ValueError("in `sql`: " + unknown("input field", each, fields))
    for each in (each for each in fields if each not in names):
        raise ValueError(f"`sql` does not use the input field '{each}'; write it there as :{each}")
    may_write = (declared.effect or "read") != "read"

    # A parameter can have any name but this one.
    async def query(_context: ToolContext, **args: Any) -> Any:
        workshop, values = _context.bench.workshop, [args.get(each) for each in names]
        database = workshop.settings(declared.database)
        if database.startswith(_POSTGRES):
            return await _on_postgres(database, sql[:end], values, declared, may_write)
        if "://" in (path := database.removeprefix("sqlite:///")):
            raise NotDone("`database` should be the path of an SQLite file, or start with postgresql://")
        given_up = threading.Event()
        try:
            file = workshop.folder / Path(path).expanduser()
            return await in_thread(lambda: _on_sqlite(file, sql[:end], values, declared, may_write, given_up))
        finally:
            given_up.set()

    made = Tool(query, name, "Run a query that is set in advance.", schema, "read")
    return [configured(made, name, declared)]


def _result(columns: Sequence[str], rows: Sequence[Any], limit: int) -> dict[str, Any]:
    if len(set(columns)) < len(columns):
        raise NotDone("two columns of the result have the same name; rename one with AS")
    named = [dict(zip(columns, as_json(tuple(row)), strict=True)) for row in rows[:limit]]
    return {"truncated": len(rows) > limit, "rows": named}


def _on_sqlite(
    file: Path, sql: str, values: list[Any], declared: Query, may_write: bool, given_up: threading.Event
) -> dict[str, Any]:
    values = [as_text(value) if isinstance(value, dict | list) else value for value in values]
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode={'rw' if may_write else 'ro'}", uri=True)) as db:
            db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            db.set_progress_handler(given_up.is_set, 10_000)
            db.execute("PRAGMA foreign_keys = ON")
            db.execute("BEGIN")
            with closing(db.execute(numbered(sql, "?"), values)) as cursor:
                rows = cursor.fetchmany(declared.max_rows + 1)
                result = _result([each[0] for each in cursor.description or ()], rows, declared.max_rows)
            [(changed,)] = db.execute("SELECT changes()")
            db.commit()
    except (sqlite3.Error, OverflowError) as error:
        hint = "; a query that writes needs `effect: once`" if "readonly" in str(error) and not may_write else ""
        raise NotDone(f"{file.name}: {error}{hint}") from None
    return result | {"changed": changed} if may_write else result


async def _on_postgres(url: str, sql: str, values: list[Any], declared: Query, may_write: bool) -> dict[str, Any]:
    if not find_spec("asyncpg"):
        raise NotDone("a query on PostgreSQL needs catherd's extra `cluster`")
    import asyncpg

    is_committing, db = False, None
    try:
        db = await asyncpg.connect(url, timeout=10)
        for kind in _AS_TEXT:
            await db.set_type_codec(kind, schema="pg_catalog", encoder=str, decoder=str, format="text")
        for kind in ("json", "jsonb"):
            await db.set_type_codec(kind, schema="pg_catalog", encoder=json.dumps, decoder=json.loads, format="text")
        await db.set_type_codec("numeric", schema="pg_catalog", encoder=str, decoder=Decimal, format="text")
        async with db.transaction(readonly=not may_write):
            # The server ends the statement even if this process is gone.
            await db.execute(f"SET LOCAL statement_timeout = {int((declared.timeout or 15) * 900) + 1}")
            statement = await db.prepare(numbered(sql, "$"))
            for value, wanted in zip(values, statement.get_parameters(), strict=True):
                if isinstance(value, float) and wanted.name.startswith("int") and not value.is_integer():
                    raise UsageError(f"{value} is not a whole number")  # the driver would cut it down
            if may_write:
                rows = await statement.fetch(*values)
            else:
                rows = await (await statement.cursor(*values)).fetch(declared.max_rows + 1)
            result = _result([each.name for each in statement.get_attributes()], rows, declared.max_rows)
            count = (statement.get_statusmsg() or "").rpartition(" ")[2]
            is_committing = True
    except Exception as error:
        # Only a commit that got no answer leaves the outcome unknown. A refused one was rolled back.
        if is_committing and not isinstance(error, asyncpg.IntegrityConstraintViolationError):
            raise
        is_write = isinstance(error, asyncpg.ReadOnlySQLTransactionError) and not may_write
        raise NotDone(describe(error) + "; a query that writes needs `effect: once`" * is_write) from None
    finally:
        if db:
            with suppress(Exception):
                await db.close(timeout=2)
    return result | {"changed": int(count) if count.isdigit() else 0} if may_write else result
