"""The events that `Team.stream` and `Team.follow` give."""

from catherd.insight.stream import (
    Event,
    Finished,
    ModelReplied,
    Recorded,
    Rejected,
    ReviewOpened,
    TaskEnded,
    TaskStarted,
    Text,
    ToolCalled,
    Verified,
)

__all__ = [
    "Event",
    "Finished",
    "ModelReplied",
    "Recorded",
    "Rejected",
    "ReviewOpened",
    "TaskEnded",
    "TaskStarted",
    "Text",
    "ToolCalled",
    "Verified",
]
