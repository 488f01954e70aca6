"""Asking a person: send a question, and suspend until the reply."""

import time
from typing import Any

from catherd.bus.post import Post
from catherd.harness.messages import Decision, Review
from catherd.harness.notices import level_of, tell
from catherd.harness.task import Task
from catherd.spec.access import ReviewKind
from catherd.spec.values import digest, encode

_OPEN = (
    "INSERT INTO reviews VALUES (?, ?, ?, ?, 'open', ?, ?, ?)"
    " ON CONFLICT (id) DO UPDATE SET status = 'open', task = excluded.task, body = excluded.body"
)


def decision_key(review_id: str) -> str:
    return f"decision:{review_id}"


def _id(task: Task, subject: str) -> str:
    return digest(task.run.id, subject)[:12]


def was_raised(task: Task, subject: str) -> bool:
    return f"review:{_id(task, subject)}" in task.mailbox.records


def raise_review(
    task: Task, subject: str, kind: ReviewKind, question: str, lasts: float | None = None, **about: Any
) -> Review:
    """Put a question, once. Its id comes from its subject, so a reply can never be taken for another's."""
    review_id = _id(task, subject)
    if review := task.mailbox.get(f"review:{review_id}", Review):
        return review
    task.guard()
    now = time.time()
    expires = None if lasts is None else now + lasts
    asked = Review(
        id=review_id,
        kind=kind,
        run_id=task.run.id,
        task=task.id,
        question=question,
        created=now,
        expires=expires,
        **about,
    )
    if task.run.stand_in and (made := task.run.stand_in.decision(task, asked)):
        task.mailbox.write(f"review:{review_id}", "review", asked)
        task.mailbox.write(decision_key(review_id), "decision", made)
        return asked
    row = (asked.id, asked.run_id, asked.task, kind, now, expires, encode(asked))
    task.mailbox.write(f"review:{review_id}", "review", asked, lambda post: post.tx.execute(_OPEN, *row))
    tell(task, review_id, level_of(asked), question, review_id)
    return asked


async def decision(task: Task, review: Review) -> Decision:
    def expire(post: Post) -> None:
        if post.tx.execute(
            "UPDATE reviews SET status = 'expired' WHERE id = ? AND status = 'open' RETURNING id", review.id
        ):
            task.mailbox.write(
                key, "decision", Decision(yes=False, by="", reason="nobody decided before the review expired")
            )

    key = decision_key(review.id)
    while not (made := task.mailbox.get(key, Decision)):
        if review.expires is not None and time.time() >= review.expires:
            task.guard()
            await task.mailbox.commit(expire)
        else:
            await task.suspend(review.expires)
    return made


def void_reviews(post: Post, task: str) -> None:
    post.tx.execute("UPDATE reviews SET status = 'void' WHERE run = ? AND task = ? AND status = 'open'", post.run, task)
