"""A person's reply to a review. It counts once, and only for the question that was put."""

from typing import Any

import msgspec

from catherd.bus.post import Post
from catherd.flow.corrections import note_decision
from catherd.harness.messages import Decision, Review
from catherd.harness.reviews import decision_key
from catherd.spec.errors import InputError, NotFoundError, UsageError
from catherd.spec.limits import SIZE
from catherd.spec.schema import Schema
from catherd.spec.values import plain
from catherd.store.database import Transaction

_CLOSED = {"decided": "has already been decided", "void": "was withdrawn when its task ended"}


def find(tx: Transaction, review_id: str) -> Review:
    rows = tx.execute("SELECT body FROM reviews WHERE id = ?", review_id)
    if not rows:
        raise NotFoundError(f"there is no review '{review_id}'; `catherd reviews` lists the open ones")
    return msgspec.json.decode(rows[0][0], type=Review)


def valid_value(review: Review, value: Any) -> Any:
    """What the person supplied: arguments, which need name only those that change, an output, or a result."""
    name = {"approval": "args", "escalation": "output", "in_doubt": "result"}[review.kind]
    try:
        value = plain(value, SIZE)
    except ValueError as error:
        raise InputError([f"{name}: {error}"]) from None
    if value is None and review.kind != "in_doubt" and review.args is not None:
        return None  # it is accepted as it was put
    if value is None and review.kind == "in_doubt" and review.schema:
        value = {}  # the output of an agent that has nothing to tell
    if review.kind == "approval":
        value = review.args | value if isinstance(value, dict) else value
    if review.schema is not None and (problems := Schema(review.schema).problems(value, name)):
        raise InputError(problems)
    return value


def decide(post: Post, review: Review, made: Decision) -> None:
    tx = post.tx
    sql = (
        "UPDATE reviews SET status = 'decided'"
        " WHERE id = ? AND status = 'open' AND (expires IS NULL OR expires > ?) RETURNING task"
    )
    if not (rows := tx.execute(sql, review.id, tx.now)):
        [(status,)] = tx.execute("SELECT status FROM reviews WHERE id = ?", review.id)
        raise UsageError(f"review {review.id} {_CLOSED.get(status, 'has expired')}")
    note_decision(post, review, made)
    post.send(rows[0][0], decision_key(review.id), "decision", made)
