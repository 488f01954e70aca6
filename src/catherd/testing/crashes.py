"""Kills a run with SIGKILL just before or just after a commit, and carries it on in a new process.

Each life is a fork, so this needs Linux or macOS, and effects must be witnessed outside the process, as in a file.
"""

import asyncio
import gc
import multiprocessing
import os
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from catherd.flow.runs import Result
from catherd.harness.messages import Review
from catherd.spec.errors import describe
from catherd.spec.values import encode
from catherd.team import Team

Decide = Callable[[Team, Review], Awaitable[Result]]


def survive(
    make_team: Callable[[], Team], name: str, input: Any = None, *, kills: Sequence[int], decide: Decide | None = None
) -> tuple[Result, int]:
    """Run to the end through one schedule of crashes, and give the result and the number of deaths.

    The nth process is killed at point `kills[n]`: point 0 is before its first commit, 1 after it, and so on.
    `decide` stands in for the person. Without it, the result may be `waiting`.
    """
    key, forking = os.urandom(8).hex(), multiprocessing.get_context("fork")
    for deaths, point in enumerate([*kills, None]):
        ours, theirs = forking.Pipe(duplex=False)
        life = forking.Process(target=_live, args=(theirs, make_team, name, input, key, point, decide))
        gc.freeze()  # a fork that collects the parent's garbage, such as a table, joins threads that it does not have
        life.start()
        gc.unfreeze()
        theirs.close()
        try:
            outcome = msgspec.json.decode(ours.recv_bytes(), type=Result | str)
        except EOFError:
            continue
        finally:
            ours.close()
            life.join()
        if isinstance(outcome, str):
            raise AssertionError(f"with kills at {list(kills)}, the run raised {outcome}")
        return outcome, deaths
    raise AssertionError(f"with kills at {list(kills)}, the last process died by itself")


def every_crash(
    make_team: Callable[[], Team], name: str, input: Any = None, *, decide: Decide | None = None
) -> Iterator[Result]:
    """One run for each point at which it can be killed. Assert on the effects, and clear them, as each result comes."""
    for point in count():
        result, deaths = survive(make_team, name, input, kills=[point], decide=decide)
        yield result
        if not deaths:
            return


def _live(
    pipe: Connection,
    make_team: Callable[[], Team],
    name: str,
    input: Any,
    key: str,
    point: int | None,
    decide: Decide | None,
) -> None:
    points = count()

    def passing() -> None:
        if next(points) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    async def run() -> Result:
        async with make_team() as team, team.opened() as engine:
            write = engine.database.write

            async def mortal(work: Any, *, sync: bool = False) -> Any:
                def watched(tx: Any) -> Any:
                    tx.after(passing)
                    result = work(tx)
                    passing()
                    return result

                return await write(watched, sync=sync)

            engine.database.write = mortal  # type: ignore[method-assign]
            result = await team.run(name, input, key=key)
            while decide and result.status == "waiting":
                result = await decide(team, result.reviews[0])
            result.output = result.report.output if result.report and not result.error else None
            return result

    try:
        pipe.send_bytes(encode(asyncio.run(run())))
    except Exception as error:
        pipe.send_bytes(encode(describe(error)))
