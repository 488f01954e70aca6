"""`fetch_url` and `web_search`. What they bring back is untrusted unless the team says otherwise."""

import ipaddress
import re
import socket
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import msgspec
from aiohttp.abc import AbstractResolver, ResolveResult
from pydantic import Field
from yarl import URL

from catherd import __version__
from catherd.spec.errors import UsageError
from catherd.spec.threads import in_thread
from catherd.spec.tool import Tool, ToolContext, tool
from catherd.spec.toolkinds import FetchUrl, WebSearch
from catherd.spec.values import brief, decode
from catherd.tools.declared import configured
from catherd.tools.hosts import HostGuard

MAX_REDIRECTS = 5
MAX_URL = 4000
MAX_RESULTS = 5_000_000
_HEADERS = {"User-Agent": f"catherd/{__version__}"}
_TEXT = re.compile(r"text/.*|application/(.*\+)?(json|xml|yaml)|application/javascript")
_UNSEEN = ("script", "style", "template", "noscript", "svg", "iframe", "object", "img", "title")
_HIDDEN = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)


def tools(name: str, declared: FetchUrl | WebSearch, folder: Path) -> list[Tool]:
    async def fetch_url(url: str, context: ToolContext) -> Any:
        assert isinstance(declared, FetchUrl)  # noqa: S101
        return await fetch(url, declared, context)

    async def web_search(query: str, context: ToolContext, limit: Annotated[int, Field(ge=1, le=20)] = 5) -> Any:
        """Search the web."""
        assert isinstance(declared, WebSearch)  # noqa: S101
        return await search(query, limit, declared, context)

    made = tool(web_search, effect="read", untrusted=True)
    if isinstance(declared, FetchUrl):
        if not find_spec("markdownify"):
            raise UsageError("fetch_url needs catherd's extra `web`")
        about = f"Read a web page as text. The hosts that can be read: {', '.join(declared.hosts)}."
        made = tool(fetch_url, description=about, effect="read", untrusted=True, timeout=30)
    return [configured(made, name, declared)]


class _Pinned(AbstractResolver):
    """Answers with the addresses that were checked, so that a second look-up cannot lead elsewhere."""

    def __init__(self, addresses: list[str]) -> None:
        self._addresses = addresses

    async def resolve(self, host: str, port: int = 0, family: Any = 0) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        pass


async def fetch(text: str, declared: FetchUrl, context: ToolContext) -> dict[str, Any]:
    guard, proxy = HostGuard(declared.hosts, declared.networks), context.bench.workshop.settings(declared.proxy)
    url = URL()
    for _ in range(MAX_REDIRECTS + 1):
        url = _next(url, text)
        host, port = url.raw_host or "", url.port or 0
        if proxy:  # it does the look-up, so only an address that is spelled out can be checked here
            entry = guard.require(host, port)
            with suppress(ValueError):
                guard.require_address(host, entry, ipaddress.ip_address(host))
        connector = aiohttp.TCPConnector(resolver=None if proxy else _Pinned(await guard.resolve(host, port)))
        context.bench.used.setdefault("hosts", []).append(f"{host}:{port}")
        try:
            async with (
                aiohttp.ClientSession(connector=connector, headers=_HEADERS) as session,
                session.get(url, allow_redirects=False, proxy=proxy) as reply,
            ):
                if reply.status in (301, 302, 303, 307, 308) and "Location" in reply.headers:
                    text = reply.headers["Location"]
                    continue
                if reply.status >= 300:
                    raise UsageError(f"{host} answered {reply.status}")
                if "Content-Type" in reply.headers and not _TEXT.fullmatch(reply.content_type):
                    raise UsageError(f"it is {brief(reply.content_type, 100)}, not text")
                body = await _read(reply, declared.max_size)
        except (aiohttp.ClientError, OSError) as error:
            raise UsageError(f"cannot read from {host}: {_reason(error)}") from None
        context.bench.used["bytes"] = len(body)
        is_html = "html" in reply.content_type
        return {"url": str(url), **await in_thread(lambda: readable(body, reply.charset, url, is_html))}  # noqa: B023
    raise UsageError(f"it was redirected more than {MAX_REDIRECTS} times")


def _next(last: URL, text: str) -> URL:
    try:
        url = last.join(URL(text.strip()))
    except ValueError:
        url = URL()
    if len(text) > MAX_URL or url.scheme not in ("http", "https") or not url.raw_host or url.user or url.password:
        raise UsageError(
            f"{brief(text)!r} is not an http or https address with no password, of {MAX_URL} characters at most"
        )
    return url


async def _read(reply: aiohttp.ClientResponse, limit: int) -> bytes:
    """The limit holds for what the body is once it is unpacked."""
    body = bytearray()
    async for chunk in reply.content.iter_chunked(65536):
        body += chunk
        if len(body) > limit:
            raise UsageError(f"it is over the limit of {limit:,} bytes")
    return bytes(body)


def _reason(error: Exception) -> str:
    """Never the error's own text, which can hold an address with a key in it."""
    return getattr(error, "strerror", None) or type(error).__name__


def readable(body: bytes, charset: str | None, url: URL, is_html: bool) -> dict[str, str]:
    """A page as Markdown, without what a person would not see."""
    import bs4
    from markdownify import MarkdownConverter

    markup = bs4.UnicodeDammit(
        body, [charset] if charset else [], is_html=is_html, user_encodings=["utf-8"]
    ).unicode_markup
    markup = (markup or "").replace("\0", "")
    if not is_html:
        return {"text": markup}
    page = bs4.BeautifulSoup(markup, "html.parser")
    title = page.title.get_text().strip() if page.title else ""
    for node in page.find_all(True):
        if node.decomposed:
            continue
        if node.name in _UNSEEN or node.has_attr("hidden") or _HIDDEN.search(str(node.get("style", ""))):
            node.decompose()
        elif node.name == "a" and node.has_attr("href"):
            with suppress(ValueError):
                node["href"] = str(url.join(URL(str(node["href"]))))
    try:
        converter = MarkdownConverter(heading_style="ATX", escape_underscores=False, escape_asterisks=False)
        text = converter.convert_soup(page)
    except RecursionError:  # tags that are never closed nest without end
        text = page.get_text("\n", strip=True)
    return {"title": title, "text": text.strip()}


async def search(query: str, limit: int, declared: WebSearch, context: ToolContext) -> list[dict[str, str]]:
    settings = context.bench.workshop.settings
    fields = settings(dict(declared.params)) | {declared.query: query}
    request: dict[str, Any] = {"params" if declared.method == "GET" else "json": fields}
    request["headers"] = _HEADERS | {"Accept": "application/json"} | settings(dict(declared.headers))
    try:
        # A redirect would take the key in the headers along.
        async with (
            aiohttp.ClientSession(trust_env=True) as session,
            session.request(declared.method, settings(declared.url), allow_redirects=False, **request) as reply,
        ):
            if reply.status != 200:
                raise UsageError(f"the search service answered {reply.status}")
            found = decode(await _read(reply, MAX_RESULTS))
    except (aiohttp.ClientError, OSError) as error:
        raise UsageError(f"cannot reach the search service: {_reason(error)}") from None
    except msgspec.DecodeError:
        raise UsageError("the search service did not answer in JSON") from None
    for part in filter(None, declared.results.split(".")):
        found = found.get(part) if isinstance(found, dict) else None
    if not isinstance(found, list):
        raise UsageError(f"the search service's answer has no list at `{declared.results}`")
    names = {"title": ("title", "name"), "url": ("url", "link"), "text": ("content", "description", "snippet", "text")}
    return [
        {name: brief(next((hit[key] for key in keys if hit.get(key)), ""), 2000) for name, keys in names.items()}
        for hit in found[:limit]
        if isinstance(hit, dict)
    ]
