"""What the four wires have in common. A stream is gathered into the reply that a plain request would have had."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, ClassVar

import msgspec

from catherd.models.base import Delta, ModelError, Offer, Reply, Request, ToolCall
from catherd.models.http import Endpoint
from catherd.models.schemas import portable
from catherd.spec.models import ModelSettings
from catherd.spec.schema import Json
from catherd.spec.values import as_text, decode, digest, encode

TIMEOUT = 120.0
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError)


class Gatherer(ABC):
    """Puts one streamed reply together."""

    is_whole = False

    @abstractmethod
    def add(self, event: Json) -> Iterator[Delta]: ...

    @abstractmethod
    def payload(self) -> Json: ...


class Wire(ABC):
    path: ClassVar[str]
    gatherer: ClassVar[type[Gatherer]]

    def __init__(self, settings: ModelSettings) -> None:
        self.settings, self.name = settings, str(settings.name)
        base, _, query = str(settings.base_url).strip().partition("?")
        url = base.rstrip("/")
        # People give the host, the API's root or the whole address.
        for part in reversed(self.path.split("/")[1:]):
            url = url.removesuffix(f"/{part}") if url.count("/") > 2 else url
        headers = {**self.headers(settings.api_key), **settings.headers}
        self.endpoint = Endpoint(url + self.path + (query and f"?{query}"), headers, settings.timeout or TIMEOUT)
        self._issuer = digest(self.path, self.endpoint.host, self.name)[:12]
        self._offered = lru_cache(1024)(lambda *offers: raw([self.offer(o, portable(o.parameters)) for o in offers]))
        self.temperature = {} if settings.temperature is None else {"temperature": settings.temperature}

    def headers(self, key: str | None) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    @abstractmethod
    def body(self, request: Request, stream: bool) -> Json: ...

    @abstractmethod
    def offer(self, offer: Offer, schema: Json) -> Json: ...

    @abstractmethod
    def read(self, payload: Json) -> Reply: ...

    async def complete(self, request: Request, extra: Mapping[str, Any] | None = None) -> Reply:
        stream = request.listen is not None if self.settings.stream is None else self.settings.stream
        body = {"model": self.name, **self.body(request, stream), **(extra or {})}
        try:
            payload = await (self._streamed(encode(body), request) if stream else self.endpoint.post(encode(body)))
            try:
                return self.read(payload or {})
            except _MALFORMED:
                raise ModelError(f"not a reply of this API: {as_text(payload)}", transient=True) from None
        except ModelError as error:
            error.message = f"{self.endpoint.host}: {error.message}"
            raise

    async def close(self) -> None:
        await self.endpoint.close()

    def tools(self, request: Request) -> Json:
        """Left out when there are none, since some servers refuse an empty list."""
        offers = request.conversation.tools
        return {"tools": self._offered(*offers)} if offers else {}

    def sealed(self, data: Any) -> Any:
        """Opaque data, marked with its issuer. The same name at another host is another issuer."""
        return {"issuer": self._issuer, "data": data} if data else None

    def unsealed(self, reply: Reply) -> Any:
        is_mine = isinstance(reply.opaque, dict) and reply.opaque.get("issuer") == self._issuer
        return reply.opaque["data"] if is_mine else None

    async def _streamed(self, body: bytes, request: Request) -> Json:
        gatherer = self.gatherer()

        def on_event(event: Json) -> bool:
            try:
                deltas = [delta for delta in gatherer.add(event) if delta.text]
            except _MALFORMED:
                raise ModelError(f"not an event of this API: {as_text(event)}", transient=True) from None
            if request.listen:
                for delta in deltas:
                    request.listen(delta)
            return bool(deltas)

        if (payload := await self.endpoint.post(body, on_event)) is not None:
            return payload  # the server does not stream
        if not gatherer.is_whole:
            raise ModelError("the stream stopped before the reply was whole", transient=True)
        return gatherer.payload()


def raw(value: Any) -> msgspec.Raw:
    return msgspec.Raw(encode(value))


def tokens(count: Any) -> int:
    """A count that is missing or absurd is 0, and is then estimated."""
    return int(count) if isinstance(count, int | float) and 0 < count < 2**40 else 0


def arguments(sent: Any) -> Any:
    """Read a call's arguments where their meaning is plain. The gate refuses whatever stays text."""
    for _ in range(2):  # some models encode them twice
        if isinstance(sent, str):
            try:
                sent = decode(sent.strip() or "null")
            except msgspec.DecodeError, RecursionError:
                break
    return {} if sent is None else sent


def replayed(call: ToolCall) -> Json:
    """Servers parse the arguments of earlier calls, and refuse the whole request if they are not an object."""
    return call.arguments if isinstance(call.arguments, dict) else {}


def declined(reason: str) -> list[ToolCall]:
    """A provider's refusal must not be taken for an answer in text."""
    return [ToolCall("decline", {"reason": f"the provider refused: {reason}"})]


def joined(parts: Any) -> str:
    return parts if isinstance(parts, str) else "".join(part.get("text") or "" for part in parts or ())
