"""JSON logs and OpenTelemetry traces, both read off the journal, and both off unless a variable asks for them."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import Any

from catherd.bus import journal
from catherd.bus.journal import Record
from catherd.bus.mailbox import Mailbox
from catherd.flow import runs
from catherd.flow.engine import Engine
from catherd.harness.task import Run
from catherd.spec.errors import UsageError
from catherd.spec.threads import in_thread
from catherd.spec.values import encode

# For each kind of record, the fields that hold no content.
_LOGGED = {
    "task": ("contract", "agent"),
    "reply": ("reply.model", "reply.input_tokens", "reply.output_tokens", "reply.cost", "took", "lost"),
    "call": ("tool", "ok", "refused", "took"),
    "attempt_failed": ("error.code",),
    "effect": ("name", "state"),
    "review": ("id", "kind"),
    "decision": ("yes", "by"),
    "event": ("topic",),
    "alert": ("cause",),
    "report": ("agent", "status", "basis", "error.code", "seconds"),
}


def attach(engine: Engine, env: Mapping[str, str], stack: AsyncExitStack) -> None:
    if form := env.get("CATHERD_LOG"):
        if form != "json":
            raise UsageError(f"CATHERD_LOG can only be 'json', not '{form}'")
        _log(engine, stack)
    if url := env.get("CATHERD_OTLP"):
        _trace(engine, url, env.get("CATHERD_OTLP_CONTENT", "").lower() in ("1", "true"), stack)


def _line(level: str, **fields: Any) -> bytes:
    return encode({"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, **fields}) + b"\n"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        os.write(2, _line(record.levelname.lower(), event="log", message=self.format(record)))


def _log(engine: Engine, stack: AsyncExitStack) -> None:
    agents, handle = dict[tuple[str, str], str](), engine.handler

    async def handler(run: Run, mailbox: Mailbox) -> None:
        agents[run.id, mailbox.task] = mailbox.address.queue
        try:
            await handle(run, mailbox)
        finally:
            agents.pop((run.id, mailbox.task), None)

    def tap(run: str, records: Sequence[Record]) -> None:
        for record in records:
            if record.kind == "attempt":
                agents[run, record.task] = record.value["agent"]
            elif record.kind in _LOGGED:
                task, value = journal.reporter(record) if record.kind == "report" else record.task, record.value
                fields = {"event": record.kind, "run": run, "task": task, "agent": agents.get((run, task), "")}
                for path in _LOGGED[record.kind]:
                    outer, _, name = path.rpartition(".")
                    if (found := (value.get(outer, {}) if outer else value).get(name)) is not None:
                        fields[name] = found
                os.write(2, _line("warning" if "code" in fields or "cause" in fields else "info", **fields))

    engine.handler, engine.bus.tap = handler, tap
    logging.getLogger("catherd").addHandler(lines := _Handler())
    stack.callback(logging.getLogger("catherd").removeHandler, lines)


def _trace(engine: Engine, url: str, with_content: bool, stack: AsyncExitStack) -> None:
    """The process that ends a run sends all its spans, so no crash or pause can leave a hole in the trace."""
    try:
        from catherd.insight.spans import Exporter
    except ModuleNotFoundError:
        raise UsageError("CATHERD_OTLP needs catherd's extra `otel`") from None
    exporter, handle = Exporter(url, with_content), engine.handler

    async def handler(run: Run, mailbox: Mailbox) -> None:
        await handle(run, mailbox)
        if not mailbox.task:
            exporter.add(*await engine.database.read(lambda tx: (runs.result(tx, run.id), journal.of_run(tx, run.id))))

    engine.handler = handler
    stack.push_async_callback(in_thread, exporter.close)
