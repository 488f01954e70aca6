"""A fork: a new run that takes another's record up to a chosen step, and is live from there."""

import msgspec

from catherd.bus import journal
from catherd.bus.post import Post
from catherd.flow import revision, runs
from catherd.harness.messages import Rerun, RunMessage
from catherd.spec.definition import Definition
from catherd.spec.errors import NotFoundError, UsageError, unknown


def fork(post: Post, definition: Definition, request: RunMessage, step: str, effects: bool) -> str:
    """Start a fork of `post.run`, and give its id. `step` is a task, with `@N` for its Nth model call."""
    records, (name, _, number) = journal.of_run(post.tx, post.run), step.partition("@")
    tasks = [record.task for record in records if record.kind == "task"]
    if (task := name if name in tasks else f"{request.name}/{name}") not in tasks:
        raise NotFoundError(unknown("step", name, tasks))
    points = [record.id for record in records if record.task == task and record.kind == ("ask" if number else "task")]
    if number and not (number.isdecimal() and 0 < int(number) <= len(points)):
        raise UsageError(f"{task} made {len(points)} model calls, so there is no call '{number}'")
    rerun = Rerun(of=post.run, task=task, position=points[int(number or 1) - 1], effects=effects)
    new = Post(post.bus, post.tx, runs.new_id())
    if effects:  # it takes the run's ledger over, so none that stands happens again
        revision.ended(post, request)
        revision.inherit(new, definition, post.run)
        note = {"step": rerun.task, "by": runs.login(), "reason": "a fork", "effects": "keep", "as": new.run}
        post.append("", "revised", "revised", note)
    return runs.create(new, definition, msgspec.structs.replace(request, rerun=rerun), None)
