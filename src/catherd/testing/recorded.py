"""A recorded run as a test."""

import os

from catherd.flow.runs import Result
from catherd.spec.threads import block
from catherd.team import Team


def assert_replays(team: Team, recording: str | os.PathLike[str]) -> Result:
    """Replay a file that `catherd export` wrote, and fail at the first step in which the team now differs."""
    found = block(team.replay(recording))
    if found.divergence:
        raise AssertionError(f"the replay diverges in {found.divergence}")
    return found.result
