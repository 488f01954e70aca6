"""The work of `sql`. A query runs in a process of its own, which can be killed and sees only copies of the tables."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from catherd.spec.errors import UsageError
from catherd.spec.threads import in_thread
from catherd.spec.tool import ToolContext
from catherd.spec.toolkinds import Sql
from catherd.spec.values import decode, encode
from catherd.tools.sources import Files
from catherd.tools.staging import Copy, staged
from catherd.tools.table import Table
from catherd.tools.workshop import Workshop

MAX_RESULT = 8_000_000
START = 30.0
_WORKER = str(Path(__file__).with_name("sql_worker.py"))


async def select(query: str, limits: Sql, context: ToolContext) -> Any:
    workshop: Workshop = context.bench.workshop
    copies = await in_thread(
        lambda: {name: _copy(workshop, files) for name, files in context.sources.items() if files.table_or_none}
    )
    tables = {name: str(copy.path / "table.parquet") for name, copy in copies.items()}
    asked = {"query": query, "tables": tables, "rows": limits.max_rows, "memory": limits.memory, "size": MAX_RESULT}
    asked |= {"time": limits.time, "duckdb": str(Path(sys.modules["duckdb"].__file__ or "").parent.parent)}
    env = {name: os.environ[name] for name in ("SYSTEMROOT", "LD_LIBRARY_PATH") if name in os.environ}
    async with workshop.sandboxes:
        pipe = subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-I", _WORKER, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=env
        )
        try:
            answer, _ = await asyncio.wait_for(process.communicate(encode(asked)), limits.time + START)
        except TimeoutError:
            raise UsageError(f"the query was stopped at its limit of {limits.time:g} s") from None
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    if not answer:
        raise UsageError(f"the query ended its process; it may have needed over {limits.memory:,} bytes of memory")
    if "error" in (reply := decode(answer)):
        raise UsageError(reply["error"])
    return reply


def _copy(workshop: Workshop, files: Files) -> Copy:
    key = "table", files.version["hash"], repr(files.declared)
    return staged(workshop, key, lambda folder: Table(files.paths, files.declared, folder / "table.parquet"))
