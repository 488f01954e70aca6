"""The dossier: all that a person needs to take a run over, as Markdown."""

import json
import re
from typing import Any

from catherd.bus import journal
from catherd.bus.journal import Record
from catherd.flow import runs, saga
from catherd.harness import ledger
from catherd.harness.messages import Call, Decision, Replied, Report, RunMessage, TaskMessage, Verdict
from catherd.spec.values import brief
from catherd.store.database import Transaction

MAX_TASKS = 50
MAX_STEPS = 40


def dossier(tx: Transaction, run_id: str) -> str:
    records, result = journal.of_run(tx, run_id), runs.result(tx, run_id)
    request = next(record for record in records if record.kind == "run").read(RunMessage)
    used = result.usage
    lines = [
        f"# Run {run_id}: {request.name}",
        f"Asked for by {_code(request.user)}. It has used {used.model_calls} model calls, {used.tool_calls} tool calls"
        f" and {used.input_tokens + used.output_tokens:,} tokens.",
    ]
    for review in result.reviews:
        lines += [f"## Open question: {review.kind} {review.id}", _block(review.question)]
    if result.error:
        lines += [f"## Why it stopped: {result.error.code}", _block(result.error.message)]
    lines += ["## The request", _block(request.input), "## Effects that stand"]
    effects = saga.standing(ledger.entries(tx, run_id))
    lines.append("\n".join(f"- {_code(effect)}" for effect in effects) or "None.")
    return "\n\n".join([*lines, "## The chain", *_chain(records, {review.task for review in result.reviews})]) + "\n"


def _chain(records: list[Record], asking: set[str]) -> list[str]:
    tasks = {record.task: record.read(TaskMessage) for record in records if record.kind == "task"}
    reports = {journal.reporter(record): record.read(Report) for record in records if record.kind == "report"}
    steps: dict[str, list[str]] = {}
    for record in records:
        if told := _step(record):
            steps.setdefault(record.task, []).append(f"- {told}")
    # In a wide run, what has not succeeded matters most.
    ranked = sorted(tasks, key=lambda name: (name not in asking, name in reports and not reports[name].error))
    shown, lines = set(ranked[:MAX_TASKS]), []
    for name, message in tasks.items():
        if name in shown:
            report, own = reports.get(name), steps.get(name, [])
            state = "waits for you" if name in asking else report.status if report else "has not ended"
            lines += [f"### {_code(name)} {state}", f"Contract {message.contract}, handled by {message.agent}. Input:"]
            lines += [_block(message.input), "\n".join(["- …"] * (len(own) > MAX_STEPS) + own[-MAX_STEPS:])]
            lines += ["Report:", _block(report.error.message if report.error else report.output)] if report else []
    return [*filter(None, lines), *[f"And {len(tasks) - len(shown):,} more tasks."] * (len(shown) < len(tasks))]


def _step(record: Record) -> str | None:
    match record.kind:
        case "reply" if text := record.read(Replied).reply.text:
            return f"The model said {_code(text)}"
        case "call":
            call = record.read(Call)
            outcome = "gave" if call.ok else "was refused:" if call.refused else "failed:"
            return f"{_code(call.tool)} with {_code(call.args)} {outcome} {_code(call.error or call.result)}"
        case "verdict" if (verdict := record.read(Verdict)).failed:
            return f"The answer {_code(verdict.output)} failed " + ", ".join(
                _code(f"{check.check}: {check.detail}" if check.detail else check.check) for check in verdict.failed
            )
        case "attempt_failed":
            return f"The attempt failed: {_code(record.value['error']['message'])}"
        case "decision":
            made = record.read(Decision)
            return f"{_code(made.by or 'nobody')} said {'yes' if made.yes else 'no'}: {_code(made.reason or '-')}"
    return None


def _fence(text: str, least: int) -> str:
    """Longer than any run of backticks inside, so that a model's text cannot become a link or a heading."""
    return "`" * max([least, *(len(found) + 1 for found in re.findall("`+", text))])


def _code(value: Any) -> str:
    text = " ".join(brief(value, 400).split()) or '""'
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text else f"`{text}`"


def _block(value: Any) -> str:
    text = brief(value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False), 4000)
    return f"{_fence(text, 3)}\n{text}\n{_fence(text, 3)}"
