"""Stands before every route, so that a new one is closed unless it is listed here as open."""

from collections.abc import Callable
from urllib.parse import quote, urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from catherd.server.caller import Caller
from catherd.server.problems import Refusal
from catherd.server.service import Service
from catherd.spec.errors import CatherdError

OPEN = ("/health", "/ready", "/sign-in", "/static/console.css", "/static/console.js", "/static/icon.svg")
MACHINES = ("/v1/", "/metrics", "/health", "/ready")
SIGN_IN_BODY = 10_000
_POLICY = "default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def is_api(request: Request) -> bool:
    return bool(request.scope["path"].startswith(MACHINES))


def cookie_name(request: Request) -> str:
    """Browsers share a host's cookies between its ports, and each port may serve another team."""
    return f"catherd-{(request.scope.get('server') or ('', 0))[1]}"


class Guard:
    def __init__(self, app: ASGIApp, service: Service, refuse: Callable[[Request, Exception], Response]) -> None:
        self.app, self.service, self.refuse = app, service, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request, received = Request(scope), 0
        most = self._most(request)

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > most:
                raise _too_large(most)
            return message

        async def hardened(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        try:
            answer = await self._screen(request, most)
        except (Refusal, CatherdError) as error:
            answer = self.refuse(request, error)
        try:
            return await (answer or self.app)(scope, counted, hardened)
        except ClientDisconnect:
            return None

    async def _screen(self, request: Request, most: int) -> Response | None:
        service, path = self.service, request.scope["path"]
        if request.method not in ("GET", "HEAD") and not is_api(request) and _is_cross_site(request):
            raise Refusal(403, "this request came from another site")
        if path not in OPEN:
            # The API never reads the cookie, so no other site can make a browser call it.
            if is_api(request):
                scheme, _, secret = request.headers.get("authorization", "").partition(" ")
                key = await service.keys.find(secret.strip()) if scheme.lower() == "bearer" else None
            else:
                key = await service.keys.signed_in(request.cookies.get(cookie_name(request), ""))
            service.pace(request, key)
            if key is None:
                if is_api(request):
                    raise Refusal(401, "send a valid key, as `Authorization: Bearer KEY`")
                return RedirectResponse(f"/sign-in?next={quote(path if request.method == 'GET' else '/')}", 303)
            request.state.caller = Caller(service, key)
        if "\0" in path or b"%00" in request.scope["query_string"]:
            raise Refusal(400, "the address holds a NUL character")
        if int(request.headers.get("content-length") or 0) > most:
            raise _too_large(most)
        return None

    def _most(self, request: Request) -> int:
        path, settings = request.scope["path"], self.service.settings
        if path.startswith(("/v1/files/", "/start/")):
            return settings.max_upload
        return SIGN_IN_BODY if path in OPEN else settings.max_body


def _too_large(most: int) -> Refusal:
    return Refusal(413, f"the body is over the limit of {most:,} bytes")


def _is_cross_site(request: Request) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != urlsplit(str(request.base_url)).netloc
