"""Serves a task from an earlier verified answer. A hit is verified again, so the cache can only save work."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from catherd.bus.shared import Cache
from catherd.harness.gate import Gate
from catherd.harness.messages import Call, Value, Verdict
from catherd.harness.own import OwnTool
from catherd.harness.routing import named
from catherd.harness.verify import Answer, verify
from catherd.models.base import ModelError
from catherd.models.embeddings import embed
from catherd.spec.errors import Failure, UsageError
from catherd.spec.limits import TIME
from catherd.spec.models import Caching
from catherd.spec.threads import in_thread
from catherd.spec.values import digest, encode, strings
from catherd.store.cache import StoredCache

MAX_ENTRY = 1_000_000
MAX_NEIGHBOURS = 256  # for one user, contract and shape of input
# Embeddings barely see these, and they change the answer: anything with a digit or an @, and negation.
_MUST_MATCH = re.compile(r"[\w@.+-]*[\d@]\w*|\b(?:no|not|never|cannot|without)\b|n['\u2019]t\b", re.IGNORECASE)
log = logging.getLogger("catherd")


class Entry(Value):
    run: str  # that did the work
    output: Any
    summary: str | None = None
    confidence: float | None = None
    calls: list[Call] = []
    tainted: list[str] = []


class Lookup(Value):
    """Journaled, so that a resumed task does not depend on what the cache holds by then."""

    entry: Entry | None = None
    similarity: float | None = None  # only of a semantic hit


async def cached(gate: Gate, work: Callable[[], Awaitable[Verdict]]) -> Verdict:
    task, settings = gate.task, gate.contract.cache
    if settings is None or any(t.effect != "read" or isinstance(t, OwnTool) for t in gate.tools.values()):
        return await work()
    if task.run.request.rerun:  # an evaluation measures the model, and a replay has its own record of the lookup
        return await _verified(gate, task.mailbox.get("cache", Lookup) or Lookup()) or await work()
    shared, ticket = task.run.models.shared, None
    place = _Place(gate, settings, shared.cache or StoredCache(task.mailbox.bus.database), await _scope(gate))
    try:
        if (lookup := task.mailbox.get("cache", Lookup)) is None:
            # The first of several identical tasks does the work, and the rest wait for its answer.
            pause = 0.0
            while not (lookup := await place.exact()) and not (ticket := await shared.rates.enter(place.key, 1, TIME)):
                task.guard()
                with task.paused():
                    await asyncio.sleep(pause := min(pause + 0.01, 0.25))
            if ticket:
                lookup = await place.exact() or await place.similar()
            if ticket and pause:  # the first has failed, and the rest must not fail one after another
                await shared.rates.leave(place.key, ticket)
                ticket = None
            task.mailbox.write("cache", "cache", lookup := lookup or Lookup())
        if verdict := await _verified(gate, lookup):
            return verdict
        await place.keep(verdict := await work())
        return verdict
    finally:
        if ticket:
            await shared.rates.leave(place.key, ticket)


async def _scope(gate: Gate) -> str:
    """All that an answer depends on, but the input."""
    task, run = gate.task, gate.task.run
    try:
        versions = await task.attend(in_thread(lambda: {n: s.version["hash"] for n, s in gate.sources.items()}))
    except (UsageError, OSError) as error:
        raise Failure("bad_source", str(error)) from None
    model = None if gate.agent.body else run.models.identity(named(gate))
    who = run.request.user, run.request.session
    return digest(who, run.definition.id, gate.contract.name, gate.agent.name, sorted(gate.tools), model, versions)


async def _verified(gate: Gate, lookup: Lookup) -> Verdict | None:
    task, entry = gate.task, lookup.entry
    if entry is None:
        return None
    # Calls that were made for another input are no evidence for this one.
    is_same = lookup.similarity is None
    task.calls = {f"cache.{at}": call for at, call in enumerate(entry.calls, 1) if is_same}
    answer = Answer(entry.output, entry.summary, entry.confidence) if is_same else Answer(entry.output)
    verdict = await verify(task, gate.contract, "cache.verdict", answer)
    if verdict.failed:
        task.calls, task.checks = {}, []
        return None
    task.tainted.update(entry.tainted)
    return verdict


class _Place:
    """Where one task's answer is kept."""

    def __init__(self, gate: Gate, settings: Caching, cache: Cache, scope: str) -> None:
        self._gate, self._settings, self._cache, self._input = gate, settings, cache, gate.task.message.input
        self.key = f"answer:{digest(scope, self._input)}"
        self._near_key = f"near:{digest(scope, _shape(self._input))}" if settings.match == "semantic" else ""
        self._vector: Any = None

    async def exact(self) -> Lookup | None:
        return await self._at(self.key)

    async def similar(self) -> Lookup | None:
        if (vector := await self._embedding()) is None:
            return None
        import numpy as np

        neighbours = await self._neighbours()
        scores = {key: float(np.frombuffer(other, "<f2") @ vector) for key, other in neighbours.items()}
        for key in sorted(scores, key=scores.__getitem__, reverse=True):
            if scores[key] >= self._settings.similarity and (found := await self._at(key, round(scores[key], 3))):
                return found
        return None

    async def keep(self, verdict: Verdict) -> None:
        gate, task, calls = self._gate, self._gate.task, list(self._gate.task.calls.values())
        # A fallback agent has sources that the key does not hold, and a person's word is for one task.
        if task.agent != gate.agent.name or verdict.basis != "verified":
            return
        entry = Entry(run=task.run.id, output=verdict.output, calls=calls, tainted=sorted(task.tainted))
        entry.summary, entry.confidence = verdict.summary, verdict.confidence
        if len(body := encode(entry)) > MAX_ENTRY:
            return
        await self._cache.put(self.key, body, self._settings.ttl)
        if (vector := await self._embedding()) is not None:
            # Two writers at once may lose a neighbour, which costs only a miss.
            neighbours = [*(await self._neighbours()).items(), (self.key, vector.astype("<f2").tobytes())]
            await self._cache.put(self._near_key, encode(dict(neighbours[-MAX_NEIGHBOURS:])), self._settings.ttl)

    async def _at(self, key: str, similarity: float | None = None) -> Lookup | None:
        body = await self._cache.get(key)
        return Lookup(entry=msgspec.json.decode(body, type=Entry), similarity=similarity) if body else None

    async def _neighbours(self) -> dict[str, bytes]:
        return msgspec.json.decode(await self._cache.get(self._near_key) or b"{}", type=dict[str, bytes])

    async def _embedding(self) -> Any:
        if self._near_key and self._vector is None:
            try:
                self._vector = await embed("\n".join(strings(self._input)))
            except ModelError as error:
                log.warning("the semantic cache is matching exactly: %s", error)
                self._near_key = ""
        return self._vector


def _shape(value: Any) -> Any:
    """An input without its wording. A text of one word is a name or a code, and counts whole."""
    if isinstance(value, dict):
        return {key: _shape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shape(item) for item in value]
    if not isinstance(value, str) or len(words := value.split()) < 2:
        return value
    found = [match for word in words for match in _MUST_MATCH.findall(word[:100])]
    return {"text": [match.lower() if re.search(r"[\d@]", match) else "not" for match in found]}
