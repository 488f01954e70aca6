"""Identical tasks that have no effects are done once in a run, as long as nothing has happened in between."""

import msgspec

from catherd.bus.post import Post
from catherd.harness import entries
from catherd.harness.ledger import changes
from catherd.harness.messages import Report, Usage
from catherd.harness.task import Task
from catherd.spec.agent import Agent
from catherd.spec.contract import Contract
from catherd.spec.together import PARENT
from catherd.spec.values import digest


async def follow(task: Task, contract: Contract, agent: Agent) -> Report | None:
    """The report of an identical task, or None if this one has to do the work."""
    mailbox, message, scope = task.mailbox, task.message, f"{task.run.id}/shared"
    if (
        "leads" in mailbox.records
        or contract.name not in task.run.definition.recurring
        or not _is_pure(task, contract, agent)
    ):
        return None

    def look(post: Post) -> Report | None:
        bare = msgspec.structs.replace(message, accounts=[], seconds=None, deadline=None, optional=False, ancestry=[])
        key = digest(msgspec.to_builtins(bare), changes(post))
        if (item := entries.get(post.tx, scope, key)) is None:
            entries.put(post.tx, scope, key, None)
            mailbox.write("leads", "leads", key)
        elif item.value is None:
            entries.put(post.tx, f"{scope}/{key}", task.id, None)
        return msgspec.convert(item.value, Report) if item and item.value else None

    while not (report := await mailbox.commit(look)):
        if "leads" in mailbox.records:
            return None
        await task.suspend()
    return msgspec.structs.replace(report, usage=Usage())


def share(post: Post, task: Task, report: Report) -> None:
    """Offer a report to the identical tasks. After a failure, the next of them tries for itself."""
    if key := task.mailbox.get("leads", str):
        scope = f"{post.run}/shared"
        if report.basis == "verified":
            entries.put(post.tx, scope, key, msgspec.structs.replace(report, same_as=task.id))
        else:
            entries.delete(post.tx, scope, key)
        for follower in entries.listed(post.tx, f"{scope}/{key}"):
            entries.delete(post.tx, f"{scope}/{key}", follower.id)
            post.send(follower.id, f"shared:{task.id}", "shared", None)


def _is_pure(task: Task, contract: Contract, agent: Agent) -> bool:
    is_social = agent.emits or agent.delegates or agent.memory or agent.facts or agent.context.labels
    if (
        is_social
        or (agent.body and agent.effect != "read")
        or contract.accept.by != PARENT
        or contract.recovery.fallback
    ):
        return False
    tools = task.grants(agent, contract)[0].values()
    return all(tool.effect == "read" and not tool.repeat and not tool.approval for tool in tools)
