"""A run's journal as OpenTelemetry spans, in the conventions for generative AI."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from catherd import __version__
from catherd.bus.journal import Record
from catherd.flow.runs import Result
from catherd.harness.messages import Error
from catherd.insight.trace import Event, TaskTrace, Trace
from catherd.spec.errors import UsageError
from catherd.spec.values import as_text, brief, digest

MAX_QUEUED = 200_000
MAX_CONTENT = 16_000
TIMEOUT = 5.0
_SCOPE = InstrumentationScope("catherd", __version__)


class Exporter:
    def __init__(self, url: str, with_content: bool) -> None:
        if not url.startswith(("http://", "https://")):
            raise UsageError(
                "CATHERD_OTLP should be the address of an OTLP/HTTP receiver, such as http://localhost:4318"
            )
        endpoint = url.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._batches = BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=TIMEOUT), MAX_QUEUED, 1000)
        self._with_content, self._resource = with_content, Resource.create()
        if str(self._resource.attributes["service.name"]).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({"service.name": "catherd"}))

    def add(self, result: Result, records: Sequence[Record]) -> None:
        for span in _Spans(result, self._resource, self._with_content).of(Trace(records)):
            self._batches.on_end(span)

    def close(self) -> None:
        self._batches.shutdown()  # type: ignore[no-untyped-call]


class _Spans:
    """The ids are those that `traceparent` gives to remote agents, so their spans join the trace."""

    def __init__(self, result: Result, resource: Resource, with_content: bool) -> None:
        self._result, self._resource, self._with_content = result, resource, with_content
        self._trace_id = int(digest(result.run_id), 16)

    def of(self, trace: Trace) -> Iterator[ReadableSpan]:
        result = self._result
        for task in trace.tasks.values():
            error = (task.report or result).error
            operation = "invoke_agent" if task.id else "invoke_workflow"
            about = {"gen_ai.operation.name": operation, "catherd.contract": task.contract, "catherd.task": task.id}
            about |= {"gen_ai.agent.name": task.agent} if task.id else {"gen_ai.workflow.name": task.contract}
            about |= {"catherd.run": result.run_id, "catherd.basis": (task.report or result).basis or "none"}
            content = {"catherd.input": task.input, "catherd.output": (task.report or result).output}
            parent = (task.id.rpartition("/")[0],) if task.id else None
            name, times = f"{operation} {task.agent or task.contract}", (task.began, task.ended or time.time())
            yield self._span(name, (task.id,), parent, times, about, content, error)
            yield from filter(None, (self._step(task, event) for event in task.events))

    def _step(self, task: TaskTrace, event: Event) -> ReadableSpan | None:
        value, place = event.value, ((task.id, event.key), (task.id,))
        times = event.at - value.get("took", 0), event.at
        if event.kind == "reply":
            reply = value["reply"]
            about = {"gen_ai.operation.name": "chat", "gen_ai.request.model": reply.get("model", "unknown")}
            about |= {f"gen_ai.usage.{name}": reply.get(name, 0) for name in ("input_tokens", "output_tokens")}
            about |= {"catherd.cost": reply["cost"]} if "cost" in reply else {}
            parts = [{"type": "text", "content": reply["text"]}] if "text" in reply else []
            parts += [{"type": "tool_call", **call} for call in reply.get("calls", ())]
            finish = "length" if reply.get("cut") else "tool_call" if "calls" in reply else "stop"
            content = {"gen_ai.output.messages": [{"role": "assistant", "parts": parts, "finish_reason": finish}]}
            error = Error(code="no_reply", message="") if value.get("lost") else None
            return self._span(
                f"chat {about['gen_ai.request.model']}", *place, times, about, content, error, SpanKind.CLIENT
            )
        if event.kind == "call":
            about = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": (name := brief(value["tool"], 64))}
            content = {"gen_ai.tool.call.arguments": value["args"], "gen_ai.tool.call.result": value.get("result")}
            error = (
                None
                if value["ok"]
                else Error(code="refused" if "refused" in value else "tool_error", message=value["error"])
            )
            return self._span(f"execute_tool {name}", *place, times, about, content, error)
        if event.kind == "review":
            decided = next((each.at for each in task.events if each.key == f"decision:{value['id']}"), task.ended)
            times, about = (event.at, decided or event.at), {"catherd.review": value["id"]}
            return self._span(f"review {value['kind']}", *place, times, about, {"catherd.question": value["question"]})
        return None

    def _span(
        self,
        name: str,
        own: tuple[str, ...],
        parent: tuple[str, ...] | None,
        times: tuple[float, float],
        about: dict[str, Any],
        content: dict[str, Any],
        error: Error | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> ReadableSpan:
        if self._with_content:
            about |= {key: brief(as_text(value), MAX_CONTENT) for key, value in content.items()}
        return ReadableSpan(
            name,
            self._context(own),
            self._context(parent) if parent else None,
            self._resource,
            about | ({"error.type": error.code} if error else {}),
            kind=kind,
            status=Status(StatusCode.ERROR, error.message if self._with_content else None) if error else Status(),
            start_time=int(times[0] * 1e9),
            end_time=int(times[1] * 1e9),
            instrumentation_scope=_SCOPE,
        )

    def _context(self, place: tuple[str, ...]) -> SpanContext:
        return SpanContext(self._trace_id, int(digest(self._result.run_id, *place)[:16], 16), False, TraceFlags(1))
