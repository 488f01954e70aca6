"""What a model is told from outside its task: shown context, its memory, and the chat so far."""

import msgspec

from catherd.bus.post import Post
from catherd.harness import entries
from catherd.harness.context import view
from catherd.harness.entries import Whose
from catherd.harness.gate import Gate
from catherd.harness.memory import recalled
from catherd.harness.messages import Briefing
from catherd.harness.task import Task
from catherd.spec.roles import CHAT
from catherd.spec.values import as_text, digest


def is_chat(task: Task) -> bool:
    return task.message.contract.startswith(f"{CHAT}:")


async def briefing(gate: Gate, attempt: str) -> Briefing:
    """Read once and journaled, because the store moves on and a conversation must not."""
    task, agent, key = gate.task, gate.agent, f"{attempt}.briefing"

    def work(post: Post) -> Briefing:
        chat = entries.get(post.tx, _scope(task), agent.name) if is_chat(task) else None
        made = msgspec.convert(chat.value, Briefing) if chat else Briefing()
        if agent.memory and (memory := recalled(post.tx, task, agent)):
            made.known.append("You remember:\n" + "\n".join(f"- {text}" for text in memory))
        for item in view(post.tx, task, agent.context.show) if agent.context.show else ():
            made.known.append(f"Context {item.id} (version {item.version}): {as_text(item.value)}")
            task.taint(item.tainted)
        task.taint(chat.tainted if chat else ())
        task.mailbox.write(key, "briefing", made)
        return made

    if not (agent.memory or agent.context.show or is_chat(task)):
        return Briefing()
    task.briefing = task.mailbox.get(key, Briefing) or await task.mailbox.commit(work)
    return task.briefing


def keep_chat(post: Post, task: Task, said: str) -> None:
    request, before = task.run.request, task.briefing
    if request.session and before:
        chat = {"notes": before.notes, "chat": [*before.chat, (task.message.input["message"], said)]}
        entries.put(
            post.tx,
            _scope(task),
            task.agent,
            chat,
            whose=Whose(None, request.user, request.session),
            tainted=task.tainted,
        )


def _scope(task: Task) -> str:
    return f"chat:{digest(task.run.request.user, task.run.request.session)}"
