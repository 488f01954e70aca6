"""One key's view of the team. The API and the console both act through it, so they cannot differ in what they allow."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, NoReturn

from catherd.bus.journal import Record
from catherd.flow.corrections import first_message
from catherd.flow.registry import Listing
from catherd.flow.revision import Effects
from catherd.flow.runs import Result, Summary
from catherd.harness.messages import Review
from catherd.insight import overview
from catherd.server import audit
from catherd.server.keys import Key, NewKey
from catherd.server.problems import Refusal
from catherd.server.service import Service
from catherd.spec.access import Power, Role, allows
from catherd.spec.agent import Agent
from catherd.spec.errors import InputError, NotFoundError, unknown
from catherd.spec.graph import Node
from catherd.spec.values import brief
from catherd.team import Deciding, RunOptions

POLL = 0.1
HEARTBEAT = 10.0


class Caller:
    def __init__(self, service: Service, key: Key) -> None:
        self.service, self.team, self.key, self.user = service, service.team, key, key.user
        self.role = service.roles.get(key.role) or Role()  # a role that the team has dropped grants nothing
        self.only = None if self.role.sees == "all" else key.user

    def may_start(self, name: str) -> bool:
        definition, role = self.team.definition, self.role
        if not allows(role.workflows if name in definition.workflows else role.contracts, name):
            return False
        return self._may_use_agents(name)

    def _may_use_agents(self, name: str) -> bool:
        """Every agent that the work can reach, and every one that it could be routed to."""
        definition, granted = self.team.definition, self.role.agents
        return "*" in granted or all(
            allows(granted, each.name)
            for contract, handler in definition.reachable(name)
            for each in (handler, *definition.handlers.get(contract.name, ()))
            if isinstance(each, Agent)
        )

    @property
    def startable(self) -> list[str]:
        return list(filter(self.may_start, self.team.definition.runnable))

    async def require(self, power: Power, run_id: str | None = None) -> None:
        if power not in self.role.may:
            await self._deny(f"use `{power}`", run_id)

    async def require_start(self, name: str) -> None:
        if name not in self.team.definition.runnable:
            raise NotFoundError(unknown("contract or workflow", name, self.startable))
        if not self.may_start(name):
            await self._deny(f"run {name}")

    async def start(
        self, name: str, input: Any, key: str | None, session: str | None, files: Mapping[str, Sequence[str]]
    ) -> str:
        await self.require_start(name)
        declared, uploads = self.team.definition.sources, self.service.uploads
        for source in (source for source in files if source not in declared):
            raise InputError([f"sources.{brief(source, 80)}: {unknown('source', source, declared)}"])
        options: RunOptions = {"key": key, "session": session, **self._bounds()}
        options["sources"] = {s: [uploads.path(self.user, i, f"sources.{s}") for i in ids] for s, ids in files.items()}
        await self.service.admit()
        run_id = await self.team.submit(name, input, **options)
        await self.note("start", run_id, self.team.definition.runnable[name][1].name, name)
        return run_id

    async def upload(self, name: str, chunks: AsyncIterator[bytes]) -> str:
        if not self.startable:
            await self._deny("send files")
        file_id = await self.service.uploads.save(self.user, name, chunks)
        await self.note("upload", detail=file_id)
        return file_id

    async def publish(self, topic: str, payload: Any, **options: Any) -> Result:
        subscribers = self.team.definition.subscribers(topic)
        if not allows(self.role.topics, topic) or not all(self._may_use_agents(each.name) for each in subscribers):
            await self._deny(f"publish {topic}")
        await self.service.admit()
        result = await self.team.publish(topic, payload, wait=False, **options, **self._bounds())
        await self.note("publish", result.run_id, detail=topic)
        return result

    async def runs(self, limit: int, user: str | None = None, **filters: str | None) -> list[Summary]:
        if self.only and user not in (None, self.only):
            return []
        return await self.team.query(lambda tx: overview.runs(tx, limit, user=self.only or user, **filters))

    async def run(self, run_id: str) -> Summary:
        """Someone else's run looks just like one that does not exist."""
        for summary in await self.runs(1, run_id=run_id):
            return summary
        raise NotFoundError(f"there is no run '{brief(run_id, 80)}'")

    async def follow(self, run_id: str, after: int) -> AsyncIterator[list[Record] | Result]:
        """A run's records as they come, and its result when that changes. An empty list is a heartbeat."""
        streams, said, beat = self.service.streams, "running", time.monotonic()
        streams[self.key.id] += 1
        try:
            while not self.service.draining:
                status = (await self.run(run_id)).status
                if records := await self.team.records(run_id, after):
                    after = records[-1].id
                    yield records
                if status != "running" and (status != said or records):
                    yield await self.team.result(run_id)
                if (said := status) not in ("running", "waiting"):
                    return
                if time.monotonic() - beat > HEARTBEAT:
                    if not await self.service.keys.is_live(self.key):
                        return
                    beat = time.monotonic()
                    yield []
                await asyncio.sleep(POLL if status == "running" else 5 * POLL)
        finally:
            streams[self.key.id] -= 1

    async def require_stream(self, run_id: str) -> None:
        await self.run(run_id)
        if self.service.streams[self.key.id] >= (most := self.service.settings.max_streams):
            raise Refusal(429, f"one key can follow {most:,} runs at a time", retry_after=5)

    def may_cancel(self, run: Summary) -> bool:
        return run.user == self.user or "cancel" in self.role.may

    async def cancel(self, run_id: str) -> Result:
        if not self.may_cancel(await self.run(run_id)):
            await self._deny("cancel someone else's run", run_id)
        result = await self.team.cancel(run_id, by=self.user, wait=False)
        await self.note("cancel", run_id)
        return result

    async def override(self, run_id: str, output: Any, reason: str) -> Result:
        agent = await self.require_correction(run_id, None)
        result = await self.team.override(run_id, output, reason=reason, by=self.user)
        await self.note("override", run_id, agent, reason)
        return result

    async def revise(self, run_id: str, step: str, output: Any, reason: str, effects: Effects | None) -> Result:
        agent = await self.require_correction(run_id, step)
        await self.service.admit()
        result = await self.team.revise(run_id, step, output, reason=reason, effects=effects, by=self.user, wait=False)
        await self.note("revise", run_id, agent, f"{step}, as {result.run_id}: {reason}")
        return result

    async def require_correction(self, run_id: str, step: str | None) -> str | None:
        """A correction reaches every agent of the run, so the role must allow them all."""
        run = await self.run(run_id)
        await self.require("correct", run_id)
        if "*" not in self.role.agents:
            for task in (await self.team.trace(run_id)).tasks.values():
                if task.agent in self.team.definition.agents and not allows(self.role.agents, task.agent):
                    await self._deny(f"correct the work of {task.agent}", run_id)
        return await self._agent(run_id, step or run.name) or await self._agent(run_id, f"{run.name}/{step}")

    async def reviews(self, limit: int, offset: int) -> list[Review]:
        return await self.team.query(lambda tx: overview.reviews(tx, limit, offset, self.only))

    async def review(self, review_id: str) -> Review:
        try:
            await self.run((review := await self.team.review(review_id)).run_id)
        except NotFoundError:
            raise NotFoundError(f"there is no review '{brief(review_id, 80)}'") from None
        return review

    async def may_decide(self, review: Review) -> bool:
        agent = await self._agent(review.run_id, review.task)
        return review.kind in self.role.reviews and allows(self.role.agents, agent or "")

    async def decide(
        self, review_id: str, verb: str, yes: bool, value: Any, reason: str | None, accept_changes: bool
    ) -> Result:
        review = await self.review(review_id)
        if not await self.may_decide(review):
            await self._deny(f"decide review {review.id}", review.run_id)
        how: Deciding = {"by": self.user, "reason": reason, "accept_changes": accept_changes, "wait": False}
        if verb == "settle":
            result = await self.team.settle(review.id, happened=yes, result=value, **how)
        else:
            result = await (
                self.team.approve(review.id, output=value, **how) if yes else self.team.reject(review.id, **how)
            )
        said = (
            f"review {review.id}",
            f"happened: {yes}" if verb == "settle" else "",
            "" if value is None else brief(value),
            reason,
        )
        await self.note(
            verb, review.run_id, await self._agent(review.run_id, review.task), "; ".join(filter(None, said))
        )
        return result

    async def registry(self) -> list[Listing]:
        return [agent for agent in await self.team.registry() if allows(self.role.agents, agent.name)]

    def graph(self) -> tuple[list[Node], list[tuple[Node, str, Node]]]:
        whole = self.team.graph()
        nodes = {node: None for node in whole.nodes if node.kind != "agent" or allows(self.role.agents, node.name)}
        return list(nodes), [(e.start, e.label, e.end) for e in whole.edges if e.start in nodes and e.end in nodes]

    async def alerts(self, limit: int, before: int | None) -> list[overview.Alert]:
        return await self.team.query(lambda tx: overview.alerts(tx, limit, before, self.only))

    async def trail(self, limit: int, before: int | None, who: str | None) -> list[audit.Act]:
        await self.require("audit")
        return await self.team.query(lambda tx: audit.listed(tx, limit, before, who))

    async def create_key(self, user: str, role: str, budget: Mapping[str, Any] | None) -> NewKey:
        await self.require("keys")
        made = await self.service.keys.create(user, role, budget)
        await self.note("create key", detail=f"{made.id} for {user} as {role}")
        return made

    async def revoke_key(self, key_id: str) -> None:
        await self.require("keys")
        await self.service.keys.revoke(key_id)
        await self.note("revoke key", detail=key_id)

    async def note(self, action: str, run: str | None = None, agent: str | None = None, detail: str = "") -> None:
        await self.service.write(lambda tx: audit.write(tx, self.user, self.key.id, action, run, agent, detail))

    def _bounds(self) -> RunOptions:
        labels = None if "*" in self.role.labels else list(self.role.labels)
        return {"user": self.user, "accounts": self.key.accounts, "labels": labels}

    async def _agent(self, run_id: str, task: str) -> str | None:
        message = await self.team.query(lambda tx: first_message(tx, run_id, task))
        return message.agent if message else None

    async def _deny(self, what: str, run_id: str | None = None) -> NoReturn:
        await self.note("denied", run_id, detail=what)
        raise Refusal(403, f"the role '{self.key.role}' may not {what}")
