"""Rendering a page. Templates escape every value, so users' and models' text stays text."""

import json
import time
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from catherd.harness.messages import Usage
from catherd.server.guard import cookie_name
from catherd.server.keys import form_token
from catherd.spec.text import safe
from catherd.spec.values import brief

WIDEST = 100_000


def _visible(value: Any) -> Any:
    if not isinstance(value, str) or isinstance(value, Markup):
        return "" if value is None else value
    return safe(value)


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _pretty(value: Any) -> str:
    text = value if isinstance(value, str) else as_json(value)
    return text if len(text) <= WIDEST else f"{text[:WIDEST]}\n… and {len(text) - WIDEST:,} more characters"


def _moment(at: float) -> Markup:
    when = datetime.fromtimestamp(at, UTC)
    return Markup('<time datetime="{}">{} UTC</time>').format(
        when.isoformat(timespec="seconds"), f"{when:%Y-%m-%d %H:%M:%S}"
    )


def span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 0) * 1000:.0f} ms"


def _money(cost: float | None) -> str:
    return "cost unknown" if cost is None else f"${cost:.4f}"


def _used(usage: Usage) -> str:
    tokens = usage.input_tokens + usage.output_tokens
    return f"{tokens:,} tokens, {_money(usage.cost)}" if usage.model_calls else ""


_templates = Environment(
    loader=PackageLoader("catherd.server"),
    autoescape=True,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {"pretty": _pretty, "moment": _moment, "span": span, "money": _money, "used": _used}
_templates.filters["brief"] = brief


def render(request: Request, page: str, status: int = 200, /, **values: Any) -> Response:
    def link(**changes: Any) -> str:
        return "?" + urlencode({k: v for k, v in {**request.query_params, **changes}.items() if v})

    html = _templates.get_template(f"{page}.html").render(
        caller=getattr(request.state, "caller", None),
        inbox=getattr(request.state, "inbox", 0),
        token=form_token(request.cookies.get(cookie_name(request), "")),
        section=request.scope["path"].split("/")[1] or "runs",
        query=request.query_params,
        link=link,
        now=time.time(),
        **values,
    )
    return HTMLResponse(html, status)
