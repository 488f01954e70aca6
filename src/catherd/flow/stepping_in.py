"""The part of `Team` with which people follow runs and correct them."""

import asyncio
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING, Any

from catherd.bus.post import Post
from catherd.flow import corrections, revision, runs
from catherd.flow.corrections import Correction
from catherd.flow.dossier import dossier
from catherd.flow.engine import Engine
from catherd.flow.revision import Effects
from catherd.flow.runs import Result
from catherd.harness.messages import Decision
from catherd.spec.definition import Definition
from catherd.spec.errors import UsageError


class SteppingIn:
    definition: Definition

    if TYPE_CHECKING:

        def opened(self) -> AbstractAsyncContextManager[Engine]: ...

    async def wait(self, run_id: str, timeout: float) -> Result:
        """Work on a run until it ends, waits for a person, or the time is up. The output is plain data."""
        async with self.opened() as engine:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    return await engine.drive(await engine.database.read(lambda tx: runs.find(tx, run_id)))
            return await engine.database.read(lambda tx: runs.result(tx, runs.find(tx, run_id)))

    async def override(self, run_id: str, output: Any, *, reason: str, by: str | None = None) -> Result:
        """Replace the result of a run that has ended. Its effects stay as they are."""
        async with self.opened() as engine:
            run_id, made = await self._correcting(engine, run_id, output, reason, by)
            run = await engine.load(run_id)
            return await engine.bus.post(
                run_id, lambda post: revision.override(post, run.definition, run.request, made), sync=True
            )

    async def revise(
        self,
        run_id: str,
        step: str,
        output: Any,
        *,
        reason: str,
        effects: Effects | None = None,
        by: str | None = None,
        wait: bool = True,
    ) -> Result:
        """Give a step another output, and run what follows it again, as a new run."""
        if effects not in (None, "keep", "redo"):
            raise UsageError("`effects` is 'keep' or 'redo'")
        async with self.opened() as engine:
            run_id, made = await self._correcting(engine, run_id, output, reason, by)
            run = await engine.load(run_id)

            def work(post: Post) -> str:
                new_id = revision.revise(post, run.definition, run.request, step, made, effects)
                if run.changed:  # a person asks for this run now, so it uses today's code
                    engine.accept_changes(Post(post.bus, post.tx, new_id))
                return new_id

            new_id = await engine.bus.post(run_id, work, sync=True)
            return await engine.drive(new_id) if wait else Result(run_id=new_id, status="running")

    async def dossier(self, run_id: str) -> str:
        """The whole chain of a run, as Markdown."""
        async with self.opened() as engine:
            return await engine.database.read(lambda tx: dossier(tx, runs.find(tx, run_id)))

    async def corrections(
        self, contract: str | None = None, *, run_id: str | None = None, user: str | None = None, limit: int = 10_000
    ) -> list[Correction]:
        """The outputs that people gave, oldest first."""
        async with self.opened() as engine:
            return await engine.database.read(lambda tx: corrections.listed(tx, contract, run_id, user, limit))

    async def _correcting(
        self, engine: Engine, run_id: str, output: Any, reason: str, by: str | None
    ) -> tuple[str, Decision]:
        if not reason.strip():
            raise UsageError("a correction needs a reason")
        made = Decision(yes=True, by=by or runs.login(), value=output, reason=reason)
        whole = await engine.database.read(lambda tx: runs.find(tx, run_id))
        await engine.database.read(lambda tx: corrections.refuse_own(tx, self.definition.access, whole, made.by))
        return whole, made
