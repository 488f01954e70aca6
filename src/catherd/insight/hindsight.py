"""The part of `Team` that looks back: replay, forks, evaluation, spending, failures, drift, and tidying up."""

import asyncio
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import msgspec

from catherd.flow import runs
from catherd.flow.runs import Result
from catherd.spec.errors import StoreError, UsageError
from catherd.spec.fields import seconds
from catherd.spec.threads import in_thread
from catherd.store import upkeep

if TYPE_CHECKING:
    from catherd.insight.drift import Drift
    from catherd.insight.evaluation import Evaluation
    from catherd.insight.periods import By, Cause, Spending
    from catherd.insight.recording import Recording
    from catherd.insight.replay import Replay
    from catherd.team import Team

DRIFT_EVERY = 600.0
PathLike = str | os.PathLike[str]


class Hindsight:
    """Each method imports what it needs, so that a team which only runs does not."""

    @property
    def _team(self) -> Team:
        return cast("Team", self)

    async def recording(self, run: PathLike) -> Recording:
        """A run of this store by its id, or one that was exported by its file."""
        from catherd.insight import recording

        if not isinstance(run, str) or not run.isalnum():
            return recording.of_file(Path(run))
        return await self._team.query(lambda tx: recording.of_run(tx, run))

    async def export(self, run_id: str) -> bytes:
        """A run as one JSON document, less what looks like a secret."""
        return msgspec.json.encode((await self.recording(run_id)).without_secrets(dict(self._team.env)))

    async def replay(self, run: PathLike) -> Replay:
        """Run a recorded run again on today's team, with no model and no tool, and find where it first differs."""
        from catherd.insight.replay import replay

        return await replay(self._team, await self.recording(run))

    async def fork(
        self, run_id: str, step: str, *, model: str | None = None, effects: bool = False, wait: bool = True
    ) -> Result:
        """Start a run on today's team that is live from `step`. Its effects are simulated unless they are allowed."""
        from catherd.flow.forks import fork

        async with self._team.opened() as engine:
            recording = await self.recording(run_id)
            request = msgspec.structs.replace(recording.request, model=model or recording.request.model)
            await self._team.require(request)
            create = partial(fork, definition=engine.definition, request=request, step=step, effects=effects)
            new_id = await engine.begin(recording.result.run_id, create, sync=True)
            return await self._team.resume(new_id) if wait else Result(run_id=new_id, status="running")

    async def evaluate(self, name: str, cases: PathLike | Iterable[Mapping[str, Any]], **how: Any) -> Evaluation:
        """Takes `repeat`, `model`, `scorer`, `judge`, `effects` and `parallel`."""
        from catherd.insight.evaluation import Case, evaluate, read_cases

        try:
            given = (
                read_cases(Path(cases))
                if isinstance(cases, str | os.PathLike)
                else msgspec.convert([*cases], list[Case])
            )
        except msgspec.ValidationError as error:
            raise UsageError(f"in the cases: {error}") from None
        return await evaluate(self._team, name, given, **how)

    async def cost(self, by: By = "contract", last: float | str = "7d") -> list[Spending]:
        from catherd.insight.periods import cost

        async with self._team.opened() as engine:
            return await cost(engine.database, by, _span(last))

    async def failures(self, last: float | str = "7d") -> list[Cause]:
        from catherd.insight.periods import failures

        async with self._team.opened() as engine:
            return await failures(engine.database, _span(last))

    async def drift(self) -> list[Drift]:
        """Test each watched field, and raise an alert for one that has shifted, once in each of its periods."""
        from catherd.insight import drift

        return await drift.alert(self._team)

    async def keep_watch(self) -> None:
        while any(contract.watch for contract in self._team.definition.contracts.values()):
            await asyncio.sleep(DRIFT_EVERY)
            with suppress(StoreError):
                await self.drift()

    async def prune(self, older_than: float | str) -> int:
        """Remove the runs that ended so long ago, and give their number."""
        before, removed, count = time.time() - _span(older_than), [""], 0
        async with self._team.opened() as engine:
            while removed := await engine.database.write(partial(upkeep.prune, before=before, after=removed[-1])):
                count += len(removed)
        return count

    async def erase(self, session: str, *, user: str | None = None) -> int:
        """Remove a session's runs, context, memory and chats, and give the number of runs."""
        async with self._team.opened() as engine:
            removed = await engine.database.write(lambda tx: upkeep.erase(tx, user or runs.login(), session), sync=True)
        if not self._team.backend.is_shared:
            await in_thread(lambda: upkeep.compact(self._team.store))
        return len(removed)

    async def back_up(self, target: PathLike) -> None:
        if self._team.backend.is_shared:
            raise UsageError("back a PostgreSQL store up with pg_dump")
        await in_thread(lambda: upkeep.back_up(self._team.store, Path(target)))


def _span(value: float | str) -> float:
    try:
        return float(seconds(value))
    except ValueError as error:
        raise UsageError(str(error)) from None
