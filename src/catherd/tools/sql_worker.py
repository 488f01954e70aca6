"""Answers one query of the `sql` tool, from standard input to standard output. It imports nothing of catherd's."""

import json
import math
import os
import sys
import threading
from decimal import Decimal
from typing import Any

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "temp_directory": "",
    "threads": 2,
}
_OVERHEAD = 500_000_000  # Python, DuckDB's code and the stacks of its threads
_replying = threading.Lock()


def reply(value: dict[str, Any]) -> None:
    with _replying:
        sys.stdout.write(json.dumps(value))
        sys.stdout.flush()
        os._exit(0)


def as_json(value: Any) -> Any:
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)


def answer(asked: dict[str, Any]) -> dict[str, Any]:
    import duckdb

    db = duckdb.connect(config=_SETTINGS | {"memory_limit": f"{asked['memory']}B"})
    db.execute("SET enable_progress_bar = false")
    for name, path in asked["tables"].items():
        db.read_parquet(path).create_view(name)
    # DuckDB leaves the allowed files writable, which is why only a SELECT is let through.
    db.execute("SET allowed_paths = ?", [list(asked["tables"].values())])
    db.execute("SET enable_external_access = false; SET lock_configuration = true")
    # Not every step of a query can be interrupted, so the whole process ends.
    late = {"error": f"the query was stopped at its limit of {asked['time']:g} s"}
    threading.Timer(asked["time"], reply, [late]).start()
    statements = db.extract_statements(asked["query"])
    if [each.type for each in statements] != [duckdb.StatementType.SELECT]:
        return {"error": "give exactly one SELECT"}
    cursor = db.execute(statements[0])
    columns = [str(each[0]) for each in cursor.description]
    if len(set(columns)) < len(columns):
        return {"error": "two columns of the result have the same name; rename one with AS"}
    rows: list[dict[str, Any]] = []
    room = asked["size"]
    while row := cursor.fetchone():
        named = dict(zip(columns, as_json(row), strict=True))
        if len(rows) == asked["rows"] or (room := room - len(json.dumps(named))) < 0:
            return {"truncated": True, "rows": rows}
        rows.append(named)
    return {"truncated": False, "rows": rows}


def main() -> None:
    asked = json.load(sys.stdin.buffer)
    sys.path.append(asked["duckdb"])  # it may be installed where an isolated Python does not look
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (asked["memory"] + _OVERHEAD,) * 2)
    try:
        reply(answer(asked))
    except Exception as error:
        reply({"error": str(error)[:1500] or type(error).__name__})


if __name__ == "__main__":
    main()
