"""The one HTTP client for models, and the one reading of their errors."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Mapping
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from catherd.models.base import ModelError
from catherd.models.streams import Events
from catherd.spec.errors import UsageError, describe
from catherd.spec.values import as_text, decode

if TYPE_CHECKING:
    import aiohttp

MAX_REPLY = 32_000_000
MAX_STREAM = 256_000_000  # each token comes in an envelope of its own
_BILLING = ("insufficient_quota", "billing_error")
# What an error inside a reply of status 200 would have had as its status.
_STATUS = {
    **dict.fromkeys(("invalid_request_error", "invalid_prompt", "context_length_exceeded", "request_too_large"), 400),
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
}
OnEvent = Callable[[dict[str, Any]], bool]


class Endpoint:
    def __init__(self, url: str, headers: Mapping[str, str], timeout: float) -> None:
        try:
            parts = urlsplit(url)
            is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_web = False
        if not is_web:
            raise UsageError("base_url should be an address that starts with http:// or https://")
        for name, value in headers.items():
            if not value.isascii() or not value.isprintable():
                raise UsageError(f"the header '{name}' holds a line break or a character that is not ASCII")
        self.url, self._timeout = url, timeout
        self.host = parts.netloc.rpartition("@")[2]
        self._headers = {"content-type": "application/json", **{k.lower(): v for k, v in headers.items()}}
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: bytes, on_event: OnEvent | None = None) -> dict[str, Any] | None:
        """Send JSON and give the JSON that comes back. A stream goes to `on_event` instead, and gives None.

        `on_event` says whether the event brought any output, which starts the timeout afresh.
        """
        import aiohttp

        session = self._session or self._connect()
        try:
            # A redirect could carry the prompt and the key to a host that the user never named.
            async with (
                asyncio.timeout(self._timeout) as limit,
                session.post(self.url, data=body, allow_redirects=False) as response,
            ):
                if on_event and response.status < 300 and response.content_type != "application/json":
                    await self._stream(response, on_event, limit)
                    return None
                if 300 <= response.status < 400:
                    raise ModelError(f"HTTP {response.status}: redirects are not followed; give the new `base_url`")
                data = bytearray()
                while chunk := await response.content.readany():
                    if len(data := data.__iadd__(chunk)) > MAX_REPLY:
                        raise ModelError(f"the reply is over {MAX_REPLY:,} bytes")
        except TimeoutError:
            raise ModelError(f"no reply within {self._timeout:g} s", transient=True) from None
        except aiohttp.ClientError as error:
            raise ModelError(describe(error), transient=True) from None
        return _payload(data, response.status, response.headers)

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _stream(self, response: aiohttp.ClientResponse, on_event: OnEvent, limit: asyncio.Timeout) -> None:
        events, size, loop = Events(), 0, asyncio.get_running_loop()

        def take(found: Iterable[bytes]) -> None:
            if sum(on_event({"done": True} if data == b"[DONE]" else _payload(data, 200, {})) for data in found):
                limit.reschedule(loop.time() + self._timeout)

        while chunk := await response.content.readany():
            if (size := size + len(chunk)) > MAX_STREAM:
                raise ModelError(f"the stream is over {MAX_STREAM:,} bytes")
            take(events.feed(chunk))
        take(events.end())

    def _connect(self) -> aiohttp.ClientSession:
        from urllib.request import getproxies, proxy_bypass

        import aiohttp

        # aiohttp's trust_env would look the proxy up again, on a thread, for every request.
        parts = urlsplit(self.url)
        is_direct = parts.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(self.host)
        self._session = aiohttp.ClientSession(
            headers=self._headers,
            proxy=None if is_direct else getproxies().get(parts.scheme),
            timeout=aiohttp.ClientTimeout(total=None),
            connector=aiohttp.TCPConnector(limit=1000),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self._session


def _payload(data: bytes | bytearray, status: int, headers: Mapping[str, str]) -> dict[str, Any]:
    try:
        payload = decode(data)
    except msgspec.DecodeError, UnicodeError, RecursionError:
        payload = {"error": f"not JSON: {data.decode(errors='replace')}" if data else "the reply is empty"}
        payload["error"] += "; does `base_url` lack its last part, such as /v1?" * (status == 404)
    if status >= 300 or not isinstance(payload, dict) or payload.get("error") or payload.get("type") == "error":
        raise refusal(status, payload, headers)
    return payload


def refusal(status: int, payload: Any, headers: Mapping[str, str]) -> ModelError:
    """The message is left whole, since a key that was cut in two could not be found in it."""
    payload = payload[0] if isinstance(payload, list) and payload else payload
    error = payload.get("error", payload) if isinstance(payload, dict) else payload
    details = error if isinstance(error, dict) else {"message": error}
    code, names = details.get("code"), [str(details.get("code")), str(details.get("type"))]
    if status < 300:
        status = code if isinstance(code, int) else next((_STATUS[n] for n in names if n in _STATUS), status)
    is_billing = any(name in _BILLING for name in names)
    transient = (status < 300 or status in (408, 409, 429) or status >= 500) and not is_billing
    return ModelError(
        f"HTTP {status}: {as_text(details.get('message') or details)}",
        transient={"true": True, "false": False}.get(headers.get("x-should-retry", ""), transient),
        retry_after=_retry_after(headers),
        bad_request=status in (400, 413, 422) and not is_billing,
    )


def _retry_after(headers: Mapping[str, str]) -> float | None:
    try:
        if "retry-after-ms" in headers:
            pause = float(headers["retry-after-ms"]) / 1000
        else:
            when = headers["retry-after"]
            pause = float(when) if when.replace(".", "").isdigit() else _until(when)
    except KeyError, ValueError:
        return None
    return max(pause, 0.0) if math.isfinite(pause) else None


def _until(date: str) -> float:
    return parsedate_to_datetime(date).timestamp() - time.time()
