"""Events: emitting them, waiting for them, and keeping those that nobody took."""

import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from catherd.bus.post import Post
from catherd.flow import lanes
from catherd.flow.children import valid_input
from catherd.harness import entries, ledger
from catherd.harness.entries import Whose
from catherd.harness.envelope import ancestry, hops, sealed
from catherd.harness.gate import Gate, Refused
from catherd.harness.messages import Message, Verdict
from catherd.harness.own import OwnTool, once, own_tool
from catherd.harness.task import Task
from catherd.spec.access import allows
from catherd.spec.definition import Definition
from catherd.spec.errors import Failure, InputError
from catherd.spec.together import OWN_TOPICS, matches
from catherd.spec.values import as_text, digest
from catherd.store.database import Transaction

DEAD, EARLY, WAITS = "dead letters", "early events", "waits"
KEPT = 7 * 86400.0  # for a step that may come to wait for it
SOON = 60.0  # a shorter wait is sat out, and a longer one leaves the run `waiting`
TOPIC = re.compile(r"[\w.:-]{1,200}")
_KEY = {"type": ["string", "integer"], "maxLength": 200}


def valid_event(team: Definition, topic: str, payload: Any, env: Mapping[str, str]) -> None:
    """Refuse a payload that a subscriber could not take, while its sender can still put it right."""
    if not TOPIC.fullmatch(topic) or topic.startswith(OWN_TOPICS):
        raise InputError([f"topic: is up to 200 letters, digits and . : - _, and does not start with {OWN_TOPICS}"])
    for contract in team.subscribers(topic):
        try:
            valid_input(contract, payload, env)
        except InputError as error:
            raise InputError(
                [f"payload{each.removeprefix('input')} (for {contract.name})" for each in error.problems]
            ) from None


def slots(team: Definition, user: str, event: Message) -> Iterator[tuple[str | None, str]]:
    """The lane and the name of each task that an event starts."""
    for contract in team.subscribers(event.topic or ""):
        lane = lanes.lane(user, contract.name, event.key) if event.receiver in (None, contract.name) else None
        yield lane, f"on:{contract.name}[{digest(event.id)[:12]}]"


def post_event(post: Post, task: Task, event: Message) -> None:
    """Hand an event to the run, unless one with its id has been, and to the run's steps that wait for it."""
    scope = f"{post.run}/events"
    if entries.get(post.tx, scope, event.id):
        return
    entries.put(post.tx, scope, event.id, event.topic, label=event.key or "")
    if not task.run.request.rerun:
        lanes.join(post, slots(task.run.definition, task.run.request.user, event))
    post.send("", f"event:{event.id}", "event", event)
    for _, waiter in waiting(post.tx, event, task.run.request.user, post.run):
        wake(post, waiter, event)


def announce(task: Task, name: str, payload: dict[str, Any], subject: str = "") -> None:
    """Emit one of the harness's own events, once for a task and a subject. Work on such an event emits none."""
    is_echo = any(hop.via and hop.via.startswith(OWN_TOPICS) for hop in task.message.ancestry)
    if (key := f"announced:{name}{subject}") not in task.mailbox.records and not is_echo:
        event = sealed(task, Message(id=digest(task.id, key), kind="event", topic=OWN_TOPICS + name, payload=payload))
        event.ancestry = ancestry(task)
        task.mailbox.write(key, "announced", None, lambda post: post_event(post, task, event))


def emit_tool(gate: Gate) -> Iterator[OwnTool]:
    task, team, allowed = gate.task, gate.task.run.definition, gate.contract.emits
    topics = [topic for topic in gate.agent.emits if allowed is None or "*" in topic or matches(topic, allowed)]

    async def emit(key: str, args: dict[str, Any]) -> Any:
        topic, order = args["topic"], None if "key" not in args else str(args["key"])
        if not matches(topic, topics) or (allowed is not None and not matches(topic, allowed)):
            raise Refused(f"this task may not emit '{topic}'")
        try:
            valid_event(team, topic, args["payload"], task.run.env)
        except InputError as error:
            raise Refused(str(error)) from None
        # The same event from the same task is one event, so that neither a retry nor a looping model doubles it.
        event_id = f"id:{args['id']}" if "id" in args else digest(task.id, topic, order, args["payload"])
        event = sealed(task, Message(id=event_id, kind="event", topic=topic, key=order, payload=args["payload"]))
        event.ancestry = ancestry(task)
        event.hops = hops(event.ancestry) + 1
        await once(task, key, lambda post: post_event(post, task, event))
        return "Emitted."

    if topics:
        wanted = {t: [c.input.json for c in team.subscribers(t) if "properties" in c.input.json] for t in topics}
        shapes: list[dict[str, Any]] = [schemas[0] if schemas else {} for schemas in wanted.values()]
        is_one = all(shape == shapes[0] for shape in shapes) and "$defs" not in shapes[0] and "*" not in "".join(topics)
        told = "" if is_one else "".join(f" The payload of {t}: {as_text(s[0])}." for t, s in wanted.items() if s)
        names = {"type": "string", "description": ", ".join(topics)} if "*" in "".join(topics) else {"enum": topics}
        required = {"topic": names, "payload": shapes[0] if is_one else {}}
        optional = {"key": _KEY, **({"id": _KEY} if gate.agent.body else {})}
        yield own_tool(emit, "emit", f"Tell the other agents about an event.{told}", required, optional, acts=True)


def waiting(tx: Transaction, event: Message, user: str, run: str | None = None) -> list[tuple[str, str]]:
    """The run and the id of each task that waits for this user's event."""
    found = [item.value for label in {"", event.key or ""} for item in entries.listed(tx, WAITS, label)]
    return [(wait["run"], wait["task"]) for wait in found if _takes(wait, event, user) and run in (None, wait["run"])]


def _takes(wait: dict[str, Any], event: Message, user: str) -> bool:
    return matches(event.topic or "", [wait["topic"]]) and (user == wait["user"] or allows(wait["users"], user))


def wake(post: Post, waiter: str, event: Message) -> None:
    """Give an event to a task, if it still waits."""
    if entries.delete(post.tx, WAITS, f"{post.run}/{waiter}"):
        entries.put(post.tx, f"{post.run}/taken", event.id, None)
        post.send(waiter, "event", "awaited", event)


async def wait_for_event(task: Task, began: float) -> Verdict:
    """The work of a waiting step. An event that came before the wait began counts too."""
    wait, mailbox, run = task.message.input | {"user": task.run.request.user}, task.mailbox, task.run
    until, task.step = began + wait["timeout"], f"the wait for {wait['topic']}"

    def register(post: Post) -> None:
        post.tx.lock(DEAD)
        entries.put(
            post.tx,
            WAITS,
            f"{run.id}/{task.id}",
            wait | {"run": run.id, "task": task.id},
            label=wait["key"] or "",
            whose=Whose(run.id),
        )
        if early := _came_early(post, wait, outside=not run.request.rerun):
            wake(post, task.id, early)

    await once(task, "wait", register)
    try:
        while not (event := mailbox.get("event", Message)):
            if time.time() < until:
                await task.suspend(until, busy=until - time.time() < SOON)
            elif await mailbox.commit(
                lambda post: entries.delete(post.tx, WAITS, f"{run.id}/{task.id}") or "event" not in mailbox.records
            ):
                about = "" if wait["key"] is None else f" with the key '{wait['key']}'"
                raise Failure("event_timeout", f"no event on {wait['topic']}{about} came within {wait['timeout']:g} s")
    except Failure:
        await mailbox.commit(lambda post: entries.delete(post.tx, WAITS, f"{run.id}/{task.id}"))
        raise
    await mailbox.commit(ledger.world_changed)
    task.taint(event.tainted)
    return Verdict(output=event.payload, checks=[], summary=f"The event {event.topic} came.")


def _came_early(post: Post, wait: dict[str, Any], outside: bool) -> Message | None:
    tx, topics = post.tx, [wait["topic"]]
    for item in entries.listed(tx, f"{post.run}/events", wait["key"]):
        if matches(item.value, topics) and (wait["key"] or not entries.get(tx, f"{post.run}/taken", item.id)):
            [(body,)] = tx.execute(
                "SELECT body FROM journal WHERE run = ? AND task = '' AND key = ?", post.run, f"event:{item.id}"
            )
            return msgspec.json.decode(body, type=Message)
    # Only a key can tell that an earlier event from outside was meant for this run.
    for scope in (EARLY, DEAD) if wait["key"] and outside else ():
        for item in entries.listed(tx, scope, wait["key"]):
            event = msgspec.convert(item.value["message"], Message)
            if not event.parent and not event.receiver and _takes(wait, event, item.value["user"]):
                entries.delete(tx, scope, item.id)
                return event
    return None


def keep_for_waits(post: Post, task: Task, event: Message) -> None:
    """An event that a subscriber took is no dead letter, and a step may yet come to wait for it."""
    steps = (step for workflow in task.run.definition.workflows.values() for step in workflow.steps.values())
    if event.key and matches(event.topic or "", [step.wait.topic for step in steps if step.wait]):
        post.tx.execute("DELETE FROM entries WHERE scope = ? AND expires <= ?", EARLY, post.tx.now)
        request = task.run.request
        kept, whose = {"user": request.user, "message": event}, Whose(post.run, request.user, request.session)
        entries.put(post.tx, EARLY, post.run, kept, label=event.key, lasts=KEPT, whose=whose)


def bury(post: Post, task: Task, event: Message, reason: str, receiver: str | None = None) -> None:
    """Put an event on the list of dead letters."""
    request = task.run.request
    if not request.rerun:
        letter = {
            "reason": reason,
            "user": request.user,
            "origin": request.resends or post.run,
            "message": msgspec.structs.replace(event, receiver=receiver, ancestry=[]),
        }
        whose = Whose(post.run, request.user, request.session)
        entries.put(
            post.tx, DEAD, digest(post.run, event.id, receiver)[:12], letter, label=event.key or "", whose=whose
        )
