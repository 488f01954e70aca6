"""Results, traces and reviews as text."""

import json
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from catherd.bus.journal import Record
    from catherd.flow.runs import Result, Summary
    from catherd.harness.messages import Review, Usage
    from catherd.insight.evaluation import Evaluation
    from catherd.insight.periods import Spending
    from catherd.insight.trace import Event, TaskTrace, Trace

_MARKS = {
    "ready": ("·", "dim"),
    "working": ("▸", "cyan"),
    "waiting": ("?", "yellow"),
    "closed": ("✓", "green"),
    "failed": ("✗", "red"),
}


def result_data(found: Result) -> dict[str, Any]:
    import msgspec

    from catherd.spec.values import decode, lenient

    # The report holds the output as plain data, where `output` may be of the user's own type.
    output = found.report.output if found.report and found.status == "succeeded" else decode(lenient(found.output))
    report = found.report and msgspec.structs.replace(found.report, output=None)
    return msgspec.structs.asdict(found) | {"output": output, "report": report}


def result(found: Result) -> str:
    lines = []
    if found.status == "succeeded":
        lines.append(json.dumps(result_data(found)["output"], indent=2, ensure_ascii=False))
    if error := found.error:
        where = "".join(f" {word} {what}" for word, what in (("in", error.task), ("at", error.step)) if what)
        lines.append(f"Stopped{where}: {error.message.removeprefix(f'{error.step}: ')} [{error.code}]")
    for effect in found.effects:
        what = f"{effect['tool']}({_short(effect['args'])})" if "tool" in effect else f"the work of {effect['agent']}"
        lines.append(
            f"{'Still stands' if effect['state'] == 'done' else 'May still stand'}: {what}, in {effect['task']}"
        )
    lines += map(review, found.reviews)
    lines += ["Its effects were simulated."] * found.simulated
    lines.append(f"Run {found.run_id} {found.status}{f' ({found.basis})' if found.basis else ''}: {usage(found.usage)}")
    return "\n".join(lines)


def usage(used: Usage) -> str:
    parts = [_count(used.model_calls, "model call"), _count(used.tool_calls, "tool call")]
    parts.append(_count(used.input_tokens + used.output_tokens, "token"))
    return ", ".join([*parts, f"${used.cost:.4f}"] if used.cost else parts)


def question(asked: Review) -> str:
    # A person approves the whole call, so none of it is left out.
    whole = f"\n{json.dumps(asked.args, indent=2, ensure_ascii=False)}" if "…" in asked.question and asked.args else ""
    return f"{asked.question}{whole}"


def review(asked: Review) -> str:
    how = {
        "approval": f"catherd approve {asked.id} [--args JSON], or catherd reject {asked.id} [--reason TEXT]",
        "in_doubt": f"catherd settle {asked.id} --happened [--result JSON], or --not-happened",
        "escalation": f"catherd approve {asked.id} --output JSON, or catherd reject {asked.id}",
    }[asked.kind]
    expiry = f", until {_when(asked.expires)}" if asked.expires else ""
    return f"Review {asked.id} ({asked.kind}, run {asked.run_id}{expiry})\n  {question(asked)}\n  {how}"


def runs(found: Sequence[Summary]) -> str:
    rows = [
        (r.run_id, r.status, _when(r.created), f"{r.finished - r.created:.1f} s" if r.finished else "", r.name)
        for r in found
    ]
    return table([("RUN", "STATUS", "STARTED", "TOOK", "NAME"), *rows]) if rows else "No runs yet."


def spending(found: Sequence[Spending], by: str) -> str:
    def change(now: float, before: float) -> str:
        return f"{now / before - 1:+.0%}" if before else "new" if now else ""

    rows = [
        (
            *(
                row.name,
                f"{row.now.model_calls:,.0f}",
                f"{row.now.tokens:,.0f}",
                change(row.now.tokens, row.before.tokens),
            ),
            f"${row.now.cost:,.4f}" + f" and {row.now.unpriced:,.0f} unpriced calls" * bool(row.now.unpriced),
            change(row.now.cost, row.before.cost),
        )
        for row in found
    ]
    return table([(by.upper(), "CALLS", "TOKENS", "CHANGE", "COST", "CHANGE"), *rows]) if rows else "No model calls."


def evaluations(found: Evaluation, baseline: Evaluation | None) -> str:
    def column(each: Evaluation) -> dict[str, str]:
        runs, used = len(each.trials), each.usage
        return {
            "Runs": f"{runs:,}",
            "Verified (95% interval)": "{:.0%} ({:.0%} to {:.0%})".format(each.verified, *each.interval),
            "Right": f"{each.right:.0%}",
            "Cases right every time": f"{each.always:.0%}",
            "Verified but wrong": str(each.wrong),
            "Mean score": "-" if each.score is None else f"{each.score:.3g}",
            "Failures": ", ".join(f"{cause} {count}" for cause, count in each.failures.items()) or "none",
            "Seconds, median and p95": f"{each.median:.2f}, {each.p95:.2f}",
            "Tokens a run": f"{(used.input_tokens + used.output_tokens) / runs:,.0f}",
            "Cost a run": "unknown" if used.cost is None else f"${used.cost / runs:.4f}",
        }

    columns = [column(each) for each in (found, baseline) if each]
    heading = [("", "NOW", "BASELINE")] * bool(baseline)
    return table([*heading, *((name, *(each[name] for each in columns)) for name in columns[0])])


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def progress(trace: Trace, record: Record) -> str | None:
    """One line for a record that someone who follows a log would want."""
    from catherd.bus.journal import reporter

    if record.kind == "task":
        return f"{record.task}: started ({trace.tasks[record.task].agent})"
    if record.kind == "report" and (task := trace.tasks.get(reporter(record))) and task.report:
        return f"{task.id}: {f'failed ({task.report.error.code})' if task.report.error else task.report.basis}"
    events = trace.tasks[record.task].events if record.task in trace.tasks else []
    if events and events[-1].key == record.key and record.kind in ("call", "attempt_failed", "review"):
        return f"{record.task or 'run'}: {_event(events[-1], 100)}"
    return None


def tree(trace: Trace, height: int) -> list[tuple[str, str]]:
    """Each line with its style. Where there are too many tasks, those that are done give way."""
    tasks = trace.in_order()
    shown = tasks if len(tasks) <= height else [task for task in tasks if task.state != "closed"][: height - 1]
    rows = []
    for task in shown:
        last = next(filter(None, (_event(event, 100) for event in reversed(task.events) if event.kind != "prompt")), "")
        rows.append((f"{_heading(task)}  {'' if task.report else last}", _MARKS[task.state][1]))
    return rows + [(f"and {len(tasks) - len(shown):,} more", "dim")] * (len(shown) < len(tasks))


def story(trace: Trace, full: bool) -> str:
    width, lines = 10**9 if full else 160, []
    for task in [*trace.in_order(), trace.tasks[""]]:
        indent = "  " * task.id.count("/") + "    "
        if task.id:
            lines += [_heading(task), f"{indent}input {_short(task.input, width)}"]
        told = [_event(event, width) for event in task.events if full or event.kind != "prompt"]
        lines += [indent + line for text in told for line in text.splitlines()]
    return "\n".join(lines)


def _heading(task: TaskTrace) -> str:
    name = task.id.rpartition("/")[2]
    who = "" if task.agent == name else f" ({task.agent})"
    used = f", {usage(task.report.usage)}" if task.report and task.report.usage.model_calls else ""
    took = (task.ended or time.time()) - task.began
    return f"{'  ' * task.id.count('/')}{_MARKS[task.state][0]} {name}{who}  {took:.1f} s{used}"


def _event(event: Event, width: int) -> str:
    value = event.value
    match event.kind:
        case "prompt":
            return f"system: {value['system']}\nuser: {value['task']}"
        case "reply":
            reply = value["reply"]
            said = ", ".join(call["name"] for call in reply.get("calls", ())) or _short(reply.get("text", ""), width)
            tokens = f"{reply.get('input_tokens', 0)} + {reply.get('output_tokens', 0)} tokens"
            tokens += f", ${reply['cost']:.4f}" if reply.get("cost") else ""
            return (
                f"model gave no reply ({tokens})"
                if value.get("lost")
                else f"model → {said} ({tokens}, {value['took']:.1f} s)"
            )
        case "call":
            outcome = (
                "refused:"
                if value.get("refused")
                else "failed:"
                if not value["ok"]
                else "done before →"
                if value.get("again")
                else "→"
            )
            got = _short(value.get("error") or value.get("result"), width)
            took = f" ({value['took']:.1f} s)" if value.get("took", 0) >= 0.05 else ""
            return f"{value['tool']}({_short(value['args'], width)}) {outcome} {got}{took}"
        case "verdict":
            return "\n".join(
                f"{'passed' if c['ok'] else 'FAILED'}: {_short(c['check'], width)}"
                + (f" ({_short(c['detail'], width)})" if "detail" in c else "")
                for c in value["checks"]
            )
        case "attempt_failed":
            return f"attempt failed: {_short(value['error']['message'], width)} [{value['error']['code']}]"
        case "review":
            return f"asks a person ({value['kind']}): {_short(value['question'], width)}"
        case "decision":
            return f"{value['by'] or 'nobody'} said {'yes' if value['yes'] else 'no'}" + "".join(
                f", {key} {_short(value[key], width)}" for key in ("value", "reason") if key in value
            )
        case "effect":
            return (
                ""
                if value["kind"] == "undo" or value["state"] == "started"
                else f"{value['name']}: {value['state'].replace('_', ' ')}"
            )
    return f"{event.kind}: {_short(value, width)}"


def _short(value: Any, width: int = 160) -> str:
    from catherd.spec.values import brief

    return " ".join(brief(value, width).split())


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
