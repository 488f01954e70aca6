"""Correcting a run that has ended: overriding its result, or editing a step and running what follows again.

A revision is a new run. It inherits the ledger, and each task that need not run again finds its report waiting.
"""

from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any, Literal

import msgspec

from catherd.bus import journal
from catherd.bus.post import Post
from catherd.flow import corrections, runs, saga
from catherd.flow.children import UNDO
from catherd.harness import ledger
from catherd.harness.ledger import Entry, Origin
from catherd.harness.messages import Decision, Report, RunMessage, TaskMessage, Usage
from catherd.spec.contract import Contract
from catherd.spec.definition import Definition
from catherd.spec.errors import InputError, NotFoundError, UsageError, unknown
from catherd.spec.limits import SIZE
from catherd.spec.values import brief, digest, encode, plain
from catherd.spec.workflow import Workflow

Effects = Literal["keep", "redo"]


class EffectsError(UsageError):
    """Effects have followed from the step, and the person must say what becomes of them."""


def override(post: Post, definition: Definition, request: RunMessage, made: Decision) -> runs.Result:
    result = ended(post, request)
    made.value = _valid(definition.resolve(request.name)[0], made.value)
    corrections.record(post, request.name, "override", result.output, made)
    was = {"status": result.status, "output": result.output, "error": result.error}
    post.append("", f"override:{digest(post.tx.now, made)}", "override", msgspec.structs.asdict(made) | {"was": was})
    result.report = _given(result.report.agent if result.report else "", made)
    result.status, result.output, result.basis, result.error = "succeeded", made.value, "person", None
    result.effects = saga.standing(ledger.entries(post.tx, post.run))
    post.tx.execute("UPDATE runs SET status = 'succeeded', result = ? WHERE id = ?", encode(result), post.run)
    return result


def revise(
    post: Post, definition: Definition, request: RunMessage, step: str, made: Decision, effects: Effects | None
) -> str:
    """Start the revision of `post.run`, and give its id."""
    tx = post.tx
    ended(post, request)
    records = journal.of_run(tx, post.run)
    tasks = {r.task: r.read(TaskMessage) for r in records if r.kind == "task" and UNDO not in r.task}
    reports = {r.task: r.read(Report) for r in records if r.kind == "given"}
    reports |= {journal.reporter(r): r.read(Report) for r in records if r.kind == "report"}
    step = step if step in tasks else f"{request.name}/{step}"
    steps = {name for name in tasks if _is_step(definition, tasks, name)}
    if step not in steps:
        raise NotFoundError(unknown("step", step.partition("/")[2], [name.partition("/")[2] for name in steps]))
    made.value = _valid(definition.resolve(tasks[step].contract)[0], made.value)
    others = {name for name in steps - set(_above(step)) if step not in (name, *_above(name))}
    entries = [(entry, _causes(entry, tasks)) for entry in ledger.entries(tx, post.run)]
    # Work that failed, or whose effects were taken back, is done again. So is all that follows from it.
    spoilt = {name for name in others if name not in reports or reports[name].error}
    spoilt.update(*(causes & others for entry, causes in entries if entry.state == "undone"))
    following = _following(definition, tasks, steps, {step, *spoilt}) & others
    again = spoilt | following
    # A workflow that runs again only to get at one step inside it keeps the others.
    shells = {top for name in spoilt for top in _above(name)} - following
    standing = [(entry, acted) for entry, causes in entries if _stands(entry) and (acted := causes & again - shells)]
    if standing and effects != "redo":
        kept = _kept(standing, effects, spoilt)
        again, standing = {name for name in again if kept.isdisjoint((name, *_above(name)))}, []

    revision = Post(post.bus, tx, runs.new_id())
    given = {name: reports[name] for name in others - again - {top for name in again for top in _above(name)}}
    for name, report in (given | {step: _given(tasks[step].agent, made)}).items():
        revision.append(name, "given", "given", msgspec.structs.replace(report, usage=Usage(), seconds=0.0))
        parent, _, child = name.rpartition("/")
        revision.append(parent, f"compensation:{child}", "compensation", None)  # the ledger that it inherits has it
    inherit(revision, definition, post.run, {entry.key for entry, _ in standing})
    note = {"step": step, "by": made.by, "reason": made.reason, "effects": effects}
    revision.append("", "revision", "revision", note | {"of": post.run})
    post.append("", "revised", "revised", note | {"as": revision.run})
    corrections.record(post, step, "revision", reports[step].output if step in reports else None, made)
    runs.create(revision, definition, request, None)
    # A restored definition holds today's code, so its own id is not the one that it is stored under.
    tx.execute(
        "UPDATE runs SET definition = (SELECT definition FROM runs WHERE id = ?) WHERE id = ?", post.run, revision.run
    )
    return revision.run


def ended(post: Post, request: RunMessage) -> runs.Result:
    if request.rerun or request.event:
        what = (
            "a fork, whose effects may be simulated" if request.rerun else "an event, which has no contract of its own"
        )
        raise UsageError(f"run {post.run} is {what}, so it cannot be corrected")
    result = runs.result(post.tx, post.run, brief=True)
    if result.status in ("running", "waiting"):
        raise UsageError(f"run {post.run} is still {result.status}; let it end, or cancel it, and then correct it")
    # A second revision would know nothing of the effects of the first.
    for (body,) in post.tx.execute(
        "SELECT body FROM journal WHERE run = ? AND task = '' AND key = 'revised'", post.run
    ):
        raise UsageError(f"run {post.run} has been revised as {msgspec.json.decode(body)['as']}; correct that one")
    return result


def _valid(contract: Contract, output: Any) -> Any:
    try:
        output = plain(output, contract.limits.size or SIZE)
    except ValueError as error:
        raise InputError([f"output: {error}"]) from None
    if problems := contract.output.problems(output, "output"):
        raise InputError(problems)
    return output


def _given(agent: str, made: Decision) -> Report:
    summary = f"{made.by} gave the output: {made.reason or brief(made.value)}"
    return Report(status="succeeded", agent=agent, output=made.value, basis="person", summary=summary)


def _causes(entry: Entry, tasks: dict[str, TaskMessage]) -> set[str]:
    """The tasks that had an effect, those above them, and those whose events started any of these."""
    # An effect that two tasks count on belongs to their parent, and `step` still names the one that had it.
    found = {name for task in (entry.task, _doer(entry)) for name in (task, *_above(task))}
    senders = {hop.task for name in found & tasks.keys() for hop in tasks[name].ancestry}
    return found.union(senders, *map(_above, senders))


def _stands(entry: Entry) -> bool:
    return bool(saga.standing([entry])) or (entry.kind == "step" and entry.state == "done")


def _step_name(task: str) -> str:
    return task.rpartition("/")[2].partition("[")[0]


def _is_step(definition: Definition, tasks: dict[str, TaskMessage], name: str) -> bool:
    parent = name.rpartition("/")[0]
    is_inside = parent in tasks and tasks[parent].agent in definition.workflows
    return is_inside and ("/" not in parent or _is_step(definition, tasks, parent))


def _following(definition: Definition, tasks: dict[str, TaskMessage], steps: set[str], changed: set[str]) -> set[str]:
    """The steps that wait, directly or not, for one that changed or for a workflow around it."""
    touched: dict[str, set[str]] = {}
    for name in changed:
        for child, parent in pairwise([name, *_above(name)]):
            touched.setdefault(parent, set()).add(_step_name(child))
    later = {parent: _after(definition.workflows[tasks[parent].agent], names) for parent, names in touched.items()}
    tops = {name for name in steps if _step_name(name) in later.get(name.rpartition("/")[0], ())}
    return {name for name in steps if name in tops or any(top in tops for top in _above(name))}


def _above(name: str) -> Iterable[str]:
    while name := name.rpartition("/")[0]:
        yield name


def _after(workflow: Workflow, names: set[str]) -> set[str]:
    found: set[str] = set()
    while more := {name for name, step in workflow.steps.items() if step.waits_for & (names | found)} - found:
        found |= more
    return found


def _kept(standing: list[tuple[Entry, set[str]]], effects: Effects | None, spoilt: set[str]) -> set[str]:
    """The steps that keep their reports because of their effects."""
    said = "; ".join(f"{e.name}{f'({brief(e.args, 100)})' if e.args else ''} in {e.task}" for e, _ in standing[:10])
    if effects is None:
        raise EffectsError(
            f"what follows has already had effects: {said}. Choose `keep`, which leaves those steps as they are,"
            " or `redo`, which undoes what can be undone and runs them again"
        )
    acted = {name for _, names in standing for name in names}
    if unfinished := acted & spoilt:
        raise EffectsError(f"{min(unfinished)} has effects that stand and no result to keep ({said}); choose `redo`")
    return acted


def inherit(new: Post, definition: Definition, old: str, redone: Collection[str] = ()) -> None:
    """Hand the ledger of run `old` on. Of the effects whose keys are in `redone`, the new run undoes what it can."""
    entries = [entry for entry in ledger.entries(new.tx, old) if _stands(entry) or entry.state == "alias"]
    compensated = {entry.task for entry in entries if entry.kind == "step" and entry.key in redone}

    def is_undone(entry: Entry) -> bool:
        tool = definition.tools.get(entry.name) if entry.kind == "tool" else None
        is_compensated = not compensated.isdisjoint((entry.task, *_above(entry.task)))
        return entry.key in redone and (is_compensated or bool(tool and tool.undo))

    partly_undone = {_doer(entry) for entry in entries if is_undone(entry)}
    for entry in entries:
        origin = entry.origin or Origin(run=old, key=entry.key, task=_doer(entry))
        copy = msgspec.structs.replace(entry, inherited=not is_undone(entry), origin=origin)
        if entry.state != "alias":
            copy.step = f"{_doer(entry)}#earlier"  # so that a repeat is told that it was done before
        if entry.kind == "agent":
            copy.key = ledger.spare_key(entry.key, digest(entry.key, new.run))
            if copy.inherited and _doer(entry) in partly_undone:
                # Its result no longer holds, and to run it again would repeat what it did by itself.
                copy.state, copy.error = "started", "calls that have since been undone (say no to run it again)"
        ledger.save(new, copy)


def _doer(entry: Entry) -> str:
    return entry.step.partition("#")[0]
