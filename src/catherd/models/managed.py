"""A model in service: the one policy for retrying, with its limits, its price, its breaker and its fallbacks."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from catherd.models.base import Delta, Model, ModelError, Reply, Request, estimate
from catherd.models.breaker import Breakers
from catherd.models.prices import Pricing, dearest
from catherd.models.secrets import redacted
from catherd.models.throttle import Throttle
from catherd.spec.errors import describe
from catherd.spec.models import ModelSettings

RETRIES = 2
MAX_PAUSE = 60.0
MAX_REST = 600.0
WINDOW = 10  # calls, so a model that fails half the time is rested too


class Link:
    """One model of a chain."""

    def __init__(self, model: Model, settings: ModelSettings, throttle: Throttle, breakers: Breakers) -> None:
        self.model, self.settings, self.throttle, self._breakers = model, settings, throttle, breakers
        self.name = getattr(model, "name", None) or settings.name or type(model).__name__
        self.max_tokens = settings.max_tokens or getattr(model, "max_tokens", None)
        self.pricing = Pricing(settings, getattr(model, "price", None))

    async def complete(self, request: Request, *, is_last: bool) -> Reply:
        """The last of a chain is always tried, and retried. For any other, the next model is the retry."""
        if self.max_tokens and self.max_tokens < (request.max_tokens or self.max_tokens + 1):
            request = replace(request, max_tokens=self.max_tokens)
        retries = RETRIES * is_last if self.settings.retries is None else self.settings.retries
        self.throttle.load += 1
        try:
            for tried in count():
                try:
                    return await self._admitted(request, is_last)
                except ModelError as error:
                    backoff = min(2**tried * random.uniform(0.25, 0.5), MAX_PAUSE)  # noqa: S311
                    pause = backoff if error.retry_after is None else error.retry_after
                    if not error.transient or tried == retries or pause > MAX_PAUSE:
                        raise
                await asyncio.sleep(pause)
        finally:
            self.throttle.load -= 1
        raise AssertionError("unreachable")

    async def _admitted(self, request: Request, is_last: bool) -> Reply:
        throttle = self.throttle
        if not throttle.is_set or (not is_last and self._breakers.is_resting(throttle.key)):
            return await self._call(request, is_last)
        async with throttle.admitted(request) as booked:
            reply = await self._call(request, is_last)
        await throttle.book_tokens(reply.input_tokens + reply.output_tokens - booked)
        return reply

    async def _call(self, request: Request, is_last: bool) -> Reply:
        key, breakers = self.throttle.key, self._breakers
        if not breakers.allows(key) and not is_last:
            raise ModelError("it has been failing, and is resting")
        try:
            reply = await self.model.complete(request)
            if not isinstance(reply, Reply):
                raise ModelError(f"`complete` gave {type(reply).__name__}, not a Reply")
        except Exception as raised:
            error = raised if isinstance(raised, ModelError) else ModelError(describe(raised))
            breakers.record(key, ok=error.bad_request)
            if error.transient and error.retry_after:
                breakers.rest(key, min(error.retry_after, MAX_REST))
            if request.listen:
                request.listen(Delta("restart"))
            error = ModelError(
                redacted(error.message, self.settings),
                transient=error.transient,
                retry_after=error.retry_after,
                bad_request=error.bad_request,
            )
        else:
            breakers.record(key, ok=True)
            counted(reply, request, self.name).cost = self.pricing.cost(reply)
            return reply
        raise error  # out here, so that it does not carry the first error and its secrets as its context


class Chain:
    """A model and its fallbacks. Each call goes to the first that answers."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links, first = links, links[0]
        self.price = dearest(link.pricing.most for link in links)
        self.name, self.max_tokens = first.name, first.max_tokens
        self.window = first.settings.window or getattr(first.model, "window", None)
        if any(hasattr(link.model, "prepare") for link in links):
            self.prepare = self._prepare

    async def complete(self, request: Request) -> Reply:
        passed: list[str] = []
        for link in self.links:
            try:
                reply = await link.complete(request, is_last=link is self.links[-1])
            except ModelError as error:
                passed.append(f"{link.name}: {error.message}")
                if link is self.links[-1]:
                    raise ModelError("; then ".join(passed), bad_request=error.bad_request) from None
            else:
                reply.passed_over = passed
                return reply
        raise AssertionError("unreachable")

    async def _prepare(self) -> None:
        """A fallback's weights are loaded only once it is needed."""
        try:
            if prepare := getattr(self.links[0].model, "prepare", None):
                await prepare()
        except ModelError:
            if len(self.links) == 1:
                raise


def counted(reply: Reply, request: Request, name: str) -> Reply:
    """Usage that a provider left out is estimated, and never zero."""
    reply.input_tokens = reply.input_tokens or request.conversation.estimate()
    reply.output_tokens = reply.output_tokens or estimate((reply.text, reply.calls))
    reply.model = reply.model or name
    return reply
