"""The one HTTP client for models, and the one policy for retrying."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from catherd.models.base import ModelError
from catherd.spec.errors import UsageError, describe
from catherd.spec.values import brief, decode

if TYPE_CHECKING:
    import aiohttp

T = TypeVar("T")
MAX_REPLY = 32_000_000
MAX_PAUSE = 60.0


class Endpoint:
    def __init__(self, url: str, headers: Mapping[str, str], *, timeout: float, retries: int) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError("base_url should start with http:// or https://")
        self.url, self._timeout, self._retries = url, timeout, retries
        self._headers = {"content-type": "application/json", **headers}
        self._host = parts.netloc.rpartition("@")[2]
        secrets = [*(value.removeprefix("Bearer ") for value in headers.values()), parts.password, parts.query]
        self._secrets = [secret for secret in secrets if secret and len(secret) > 3]
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: bytes, read: Callable[[Any], T]) -> T:
        """Send JSON, and give the JSON that comes back to `read`, which may also raise ModelError."""
        attempt = 0
        while True:
            try:
                return read(await self._send(body))
            except ModelError as error:
                pause = error.retry_after if error.retry_after is not None else 2**attempt * random.uniform(0.25, 0.5)  # noqa: S311
                if not error.transient or attempt == self._retries or pause > MAX_PAUSE:
                    raise ModelError(self._redacted(f"{self._host}: {error}"), transient=error.transient) from None
            attempt += 1
            await asyncio.sleep(pause)

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _send(self, body: bytes) -> Any:
        import aiohttp

        session = self._session or self._connect()
        try:
            # A redirect could carry the prompt to a host that the user never named.
            async with session.post(self.url, data=body, allow_redirects=False) as response:
                data = bytearray()
                while chunk := await response.content.readany():
                    if len(data := data.__iadd__(chunk)) > MAX_REPLY:
                        raise ModelError(f"the reply is over {MAX_REPLY:,} bytes")
        except TimeoutError:
            raise ModelError(f"no reply within {self._timeout:g} s", transient=True) from None
        except (aiohttp.ClientError, ValueError) as error:
            raise ModelError(describe(error), transient=isinstance(error, aiohttp.ClientError)) from None
        try:
            payload = decode(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            payload = {"error": data[:500].decode(errors="replace") or "the reply is empty"}
        if response.status >= 300 or not isinstance(payload, dict) or payload.get("error"):
            raise refusal(response.status, payload, response.headers)
        return payload

    def _connect(self) -> "aiohttp.ClientSession":
        from urllib.request import getproxies, proxy_bypass

        import aiohttp

        # aiohttp's trust_env would look the proxy up again, on a thread, for every request.
        parts = urlsplit(self.url)
        is_direct = parts.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(self._host)
        self._session = aiohttp.ClientSession(
            headers=self._headers,
            proxy=None if is_direct else getproxies().get(parts.scheme),
            timeout=aiohttp.ClientTimeout(total=self._timeout),
            connector=aiohttp.TCPConnector(limit=1000),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self._session

    def _redacted(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return brief(text, 600)


def refusal(status: int, payload: Any, headers: Mapping[str, str]) -> ModelError:
    payload = payload[0] if isinstance(payload, list) and payload else payload
    error = payload.get("error", payload) if isinstance(payload, dict) else payload
    details = error if isinstance(error, dict) else {"message": error}
    if status < 300 and isinstance(details.get("code"), int):
        status = details["code"]
    is_billing = "insufficient_quota" in (details.get("type"), details.get("code"))
    transient = (status < 300 or status in (408, 409, 429) or status >= 500) and not is_billing
    return ModelError(
        f"HTTP {status}: {brief(details.get('message') or details, 5000)}",
        transient={"true": True, "false": False}.get(headers.get("x-should-retry", ""), transient),
        retry_after=_retry_after(headers),
    )


def _retry_after(headers: Mapping[str, str]) -> float | None:
    try:
        if "retry-after-ms" in headers:
            return float(headers["retry-after-ms"]) / 1000
        when = headers["retry-after"]
        return float(when) if when[:1].isdigit() else parsedate_to_datetime(when).timestamp() - time.time()
    except (KeyError, ValueError):
        return None
