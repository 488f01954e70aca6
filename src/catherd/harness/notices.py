"""Telling people. A notice is a mailbox of its run, so it is as durable as the thing that it tells of."""

from catherd.bus.post import Post
from catherd.harness.messages import Review, Value
from catherd.harness.task import Task
from catherd.spec.oversight import Level
from catherd.spec.together import OWN_TOPICS
from catherd.spec.values import digest

PREFIX = "!"  # no task's name can start with it


class Notice(Value):
    id: str  # the same on every try, so that a receiver can drop a repeat
    channel: str
    level: Level
    run_id: str
    task: str
    agent: str
    text: str
    review: str | None = None


def tell(task: Task, subject: str, level: Level, text: str, review: str | None = None, **more: str) -> None:
    """With the task's next commit, send a notice to each channel, and an event to the contracts that subscribe."""
    team, topic = task.run.definition, "review" if review else "alert"
    if task.announce and team.subscribers(OWN_TOPICS + topic):
        about = {"task": task.id, "contract": task.message.contract, "agent": task.agent, "level": level}
        task.announce(task, topic, about | {"message": text} | ({"review": review} if review else more), subject)
    if team.notify and (key := f"told:{subject}") not in task.mailbox.records:
        task.mailbox.write(key, "told", None, lambda post: _notify(post, task, subject, level, text, review))


def _notify(post: Post, task: Task, subject: str, level: Level, text: str, review: str | None) -> None:
    for name, channel in task.run.definition.notify.items():
        if level in channel.on and not task.run.request.rerun:
            mark = digest(post.run, task.id, subject, name)
            notice = Notice(
                id=mark, channel=name, level=level, run_id=post.run, task=task.id, agent=task.agent, text=text
            )
            notice.review = review
            post.open(PREFIX + mark, "", "notice", notice)


def level_of(review: Review) -> Level:
    """A pause asks about something that an agent proposes. In a takeover, the agent cannot go on."""
    return "pause" if review.kind != "in_doubt" and review.args is not None else "takeover"
