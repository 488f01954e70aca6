"""Hints over RabbitMQ: a quorum queue for each agent and workflow, and one for new runs.

A hint is acknowledged once its mailbox has been claimed in the store. From then on the lease protects the task, so
neither the broker's ack timeout nor its delivery limit can touch it.
"""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Collection
from contextlib import suppress
from typing import Any

import aio_pika
import msgspec
from aio_pika.abc import AbstractChannel, AbstractIncomingMessage, AbstractQueue
from aio_pika.exceptions import AuthenticationError, ProbableAuthenticationError

from catherd.bus.dispatcher import Address, Hear
from catherd.spec.errors import UsageError
from catherd.store.urls import shown

MAX_UNSENT = 10_000
BATCH = 500
TIMEOUT = 10.0
RETRY = 1.0
_QUEUE: dict[str, Any] = {"x-queue-type": "quorum", "x-max-length": 1_000_000}
log = logging.getLogger("catherd")


class Rabbit:
    """Connects when first needed, and again whenever it has to. While it cannot, workers poll the store."""

    def __init__(self, url: str, prefix: str) -> None:
        self._url, self._prefix = url, prefix
        self.is_connected = False
        self._error: Exception | None = None
        self._unsent: list[Address] = []
        self._wanted: tuple[Collection[str], int, Hear] | None = None
        self._stirred, self._tried, self._sent = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None
        self._acks: set[asyncio.Future[None]] = set()
        for library in ("aiormq", "aio_pika"):  # they log a traceback for what is reported here in a line
            if not logging.getLogger(library).level:
                logging.getLogger(library).setLevel(logging.CRITICAL)

    def announce(self, address: Address) -> bool:
        if self._error or len(self._unsent) >= MAX_UNSENT:
            return False
        self._unsent.append(address)
        self._stir()
        return True

    async def listen(self, queues: Collection[str], ahead: int, hear: Hear) -> None:
        """A broker that is down may come up. One that refuses us will not change its mind."""
        self._wanted = queues, ahead, hear
        self._tried.clear()
        self._stir()
        await self._tried.wait()
        cause: BaseException | None = self._error
        while cause:
            if isinstance(cause, AuthenticationError | ProbableAuthenticationError | ssl.SSLError | ValueError):
                raise UsageError(f"cannot use the broker {shown(self._url)}: {_reason(cause)}")
            cause = cause.__cause__

    async def stop_listening(self) -> None:
        if self._wanted:
            self._wanted = None
            self._stir()

    async def close(self) -> None:
        if self._keeper:
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if self._error else 3):
                    await self._sent.wait()
            self._keeper.cancel()
            await asyncio.wait([self._keeper])

    def _stir(self) -> None:
        self._sent.clear()
        self._stirred.set()
        self._keeper = self._keeper or asyncio.create_task(self._keep())

    async def _keep(self) -> None:
        while True:
            try:
                await self._session()
            except (Exception, asyncio.CancelledError) as error:
                # The library cancels what was waiting on a connection that it has lost.
                if self._keeper and self._keeper.cancelling():
                    raise
                if not self._error:
                    log.warning("no broker at %s, so workers poll the store: %s", shown(self._url), _reason(error))
                self._error = error if isinstance(error, Exception) else ConnectionError()
            self.is_connected = False
            self._unsent.clear()
            self._tried.set()
            self._sent.set()
            await asyncio.sleep(RETRY)

    async def _session(self) -> None:
        url = self._url if "heartbeat=" in self._url else f"{self._url}{'&' if '?' in self._url else '?'}heartbeat=10"
        connection = await aio_pika.connect(url, timeout=TIMEOUT)
        try:
            async with asyncio.timeout(TIMEOUT):
                out = await connection.channel(publisher_confirms=True, on_return_raises=True)
            out.close_callbacks.add(lambda *_: self._stirred.set())
            declared: set[str] = set()
            inbound: AbstractChannel | None = None
            heard = None
            while True:
                self._stirred.clear()
                async with asyncio.timeout(3 * TIMEOUT):
                    if out.is_closed or (inbound and inbound.is_closed):
                        raise ConnectionError("it closed the channel")
                    if heard is not self._wanted:
                        if inbound:
                            await inbound.close()  # which gives back the hints that were not acknowledged
                        heard, inbound = self._wanted, None
                        if heard:
                            await self._consume(inbound := await connection.channel(), *heard)
                    await self._publish(out, declared)
                if self._error:
                    log.warning("the broker is back")
                self._error, self.is_connected = None, True
                if heard is self._wanted and not self._unsent:
                    self._tried.set()
                    self._sent.set()
                    await self._stirred.wait()
        finally:
            with suppress(Exception):
                await asyncio.wait_for(connection.close(), 1)

    async def _publish(self, channel: AbstractChannel, declared: set[str]) -> None:
        batch, self._unsent = self._unsent[:BATCH], self._unsent[BATCH:]
        for queue in {address.queue for address in batch} - declared:
            await self._declare(channel, queue)
            declared.add(queue)
        publish, kept = channel.default_exchange.publish, aio_pika.DeliveryMode.PERSISTENT
        await asyncio.gather(
            *(publish(aio_pika.Message(msgspec.json.encode(a), delivery_mode=kept), self._name(a.queue)) for a in batch)
        )

    async def _consume(self, channel: AbstractChannel, queues: Collection[str], ahead: int, hear: Hear) -> None:
        async def deliver(message: AbstractIncomingMessage) -> None:
            try:
                address = msgspec.json.decode(message.body, type=Address)
            except msgspec.DecodeError:
                return self._soon(message.ack())
            hear(address, lambda: self._soon(message.ack()))

        channel.close_callbacks.add(lambda *_: self._stirred.set())
        # A queue that is deleted cancels its consumers, and starting over declares it again.
        (await channel.get_underlay_channel()).on_consumer_cancel_callbacks.add(lambda _: self._soon(channel.close()))
        await channel.set_qos(prefetch_count=ahead)
        for queue in queues:
            await (await self._declare(channel, queue)).consume(deliver)

    async def _declare(self, channel: AbstractChannel, queue: str) -> AbstractQueue:
        return await channel.declare_queue(self._name(queue), durable=True, arguments=_QUEUE)

    def _name(self, queue: str) -> str:
        name = f"{self._prefix}.{queue}" if queue else self._prefix
        return name.encode("ascii", "backslashreplace").decode().replace("\\", "_")[:200]

    def _soon(self, work: Awaitable[None]) -> None:
        """An ack that is lost only has its hint come again."""
        self._acks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._acks.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())


def _reason(error: BaseException) -> str:
    if isinstance(error, ValueError) and not isinstance(error, ssl.SSLError):  # its text can quote the password
        return "CATHERD_BROKER is not a valid URL"
    return str(error) or "it does not answer"
