"""What outlasts a run: an agent's own conclusions, and facts published for all. Only a verified task adds to them."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from catherd.bus.post import Post
from catherd.harness import entries
from catherd.harness.entries import Whose
from catherd.harness.gate import Gate, Refused
from catherd.harness.own import OwnTool, own_tool
from catherd.harness.task import Task
from catherd.spec.agent import Agent
from catherd.spec.errors import unknown
from catherd.spec.values import digest
from catherd.store.database import Transaction

MAX_FACTS = 1000
MAX_FOUND = 20
# Too short for a transcript or a document, so that only a conclusion fits.
SENTENCE = {"type": "string", "minLength": 1, "maxLength": 500}


def recalled(tx: Transaction, task: Task, agent: Agent) -> list[str]:
    items = entries.listed(tx, _memory(task, agent)[0])
    task.taint(origin for item in items for origin in item.tainted)
    return [item.value for item in items]


def memory_tools(gate: Gate) -> Iterator[OwnTool]:
    task, agent = gate.task, gate.agent

    async def remember(key: str, args: dict[str, Any]) -> str:
        return "It will be kept if this task succeeds."

    async def recall(key: str, args: dict[str, Any]) -> list[str]:
        return await task.mailbox.commit(lambda post: recalled(post.tx, task, agent))

    async def publish_fact(key: str, args: dict[str, Any]) -> str:
        used = {call.tool for call in task.calls.values() if call.ok and call.tool in task.run.definition.tools}
        read = {name for call in task.calls.values() for name in call.sources}
        known = used | read | {path for name in read for path in task.run.sources[name].paths}
        if args["source"] not in known:
            raise Refused(
                "a fact names a tool, source or file that this task used: " + unknown("source", args["source"], known)
            )
        return "It will be published if this task succeeds."

    async def read_facts(key: str, args: dict[str, Any]) -> list[Any]:
        facts = await task.mailbox.commit(lambda post: entries.listed(post.tx, _facts(task)[0]))
        words = re.findall(r"\w+", args.get("about", "").lower())
        scored = [(sum(word in item.value["fact"].lower() for word in words), item.at, item) for item in facts]
        scored.sort(key=lambda each: each[:2], reverse=True)
        found = [item for score, _, item in scored[:MAX_FOUND] if score or not words]
        task.taint(origin for item in found for origin in item.tainted)
        return [item.value for item in found]

    if agent.memory:
        yield own_tool(
            remember, "remember", "Keep one short conclusion for your later tasks.", {"conclusion": SENTENCE}, acts=True
        )
    if agent.memory and agent.body:  # a model is shown its memory
        yield own_tool(recall, "recall", "Give what you have remembered.", {})
    if agent.facts:
        yield own_tool(read_facts, "read_facts", "Find facts that agents have published.", {}, {"about": SENTENCE})
    if agent.facts == "write":
        fields = {"fact": SENTENCE, "source": SENTENCE}
        yield own_tool(
            publish_fact, "publish_fact", "Publish a fact, with the tool or file that it came from.", fields, acts=True
        )


def keep(post: Post, task: Task, agent: Agent) -> None:
    """Store what a verified task asked to have kept."""
    tx, made = post.tx, [call for call in task.calls.values() if call.ok]
    if agent.memory and (conclusions := [call.args["conclusion"] for call in made if call.tool == "remember"]):
        scope, whose = _memory(task, agent)
        for text in conclusions[-agent.memory.size :]:
            entries.put(tx, scope, digest(text), text, whose=whose, tainted=task.tainted)
        entries.trim(tx, scope, agent.memory.size)
    if agent.facts == "write" and (facts := [call.args for call in made if call.tool == "publish_fact"]):
        scope, whose = _facts(task)
        stamp = {"agent": agent.name, "time": datetime.fromtimestamp(tx.now, UTC).isoformat(timespec="seconds")}
        for fact in facts:
            entries.put(tx, scope, digest(fact), fact | stamp, whose=whose, tainted=task.tainted)
        entries.trim(tx, scope, MAX_FACTS)


def _memory(task: Task, agent: Agent) -> tuple[str, Whose]:
    request = task.run.request
    session = None if agent.memory and agent.memory.per == "user" else request.session
    return f"memory:{digest(request.user, session, agent.name)}", Whose(None, request.user, session)


def _facts(task: Task) -> tuple[str, Whose]:
    request = task.run.request
    return f"facts:{digest(request.user, request.session)}", Whose(None, request.user, request.session)
