"""The handler of a notice's mailbox: deliver it, at least once, and try again for about a day."""

import hashlib
import hmac
import html
import time
from collections.abc import Mapping
from itertools import count
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec

from catherd.bus.mailbox import Mailbox
from catherd.flow.dossier import dossier
from catherd.harness.messages import Value
from catherd.harness.notices import Notice
from catherd.spec.errors import UsageError
from catherd.spec.oversight import Channel
from catherd.spec.settings import connect
from catherd.spec.threads import in_thread
from catherd.spec.values import brief, encode

TRIES = 36
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 3600.0
TIMEOUT = 10.0
_TITLES = {"alert": "Alert", "pause": "Review needed", "takeover": "Takeover needed"}


class Delivery(Value):
    channel: str
    error: str | None = None
    again_at: float | None = None


async def deliver(mailbox: Mailbox, channels: Mapping[str, Channel], env: Mapping[str, str]) -> None:
    notice = mailbox.records["notice"].read(Notice)
    for number in count(1):
        if (tried := mailbox.get(f"try:{number}", Delivery)) is None:
            tried = Delivery(channel=notice.channel, error=await _try(mailbox, notice, channels, env))
            if tried.error and number < TRIES:
                tried.again_at = time.time() + min(FIRST_PAUSE * 2 ** (number - 1), LONGEST_PAUSE)
            mailbox.write(f"try:{number}", "delivery", tried)
        if tried.again_at is None:
            return await mailbox.close(lambda post: None)
        while time.time() < tried.again_at:
            await mailbox.wait(tried.again_at)
    raise AssertionError("unreachable")


async def _try(mailbox: Mailbox, notice: Notice, channels: Mapping[str, Channel], env: Mapping[str, str]) -> str | None:
    """Send once, and say what went wrong. An address is a secret, so no library's message is kept."""
    if (channel := channels.get(notice.channel)) is None:
        return "the team no longer has this channel"
    told = await mailbox.commit(lambda post: dossier(post.tx, post.run) if notice.level == "takeover" else None)
    page = f"reviews/{notice.review}" if notice.review else f"runs/{notice.run_id}"
    link = f"{env['CATHERD_URL'].rstrip('/')}/{page}" if env.get("CATHERD_URL") else None
    title = f"{_TITLES[notice.level]}: {notice.task or 'the run'} in run {notice.run_id}"
    try:
        if channel.webhook:
            body = encode(msgspec.structs.asdict(notice) | {"url": link, "dossier": told})
            return await _post(connect(channel.webhook, env), body, connect(channel.secret, env))
        if channel.slack:
            return await _post(connect(channel.slack, env), encode(_slack(title, notice.text, told, link)), None)
        text = "\n\n".join(filter(None, (notice.text, link, told)))
        settings = connect([channel.smtp, channel.sender, list(channel.email)], env)
        await in_thread(lambda: _mail(notice.id, title, text, *settings))
        return None
    except UsageError as error:
        return str(error)
    except Exception as error:
        return type(error).__name__


def _slack(title: str, text: str, told: str | None, link: str | None) -> dict[str, Any]:
    # Plain text, so that a model can neither mention a channel nor disguise a link. A section holds 3,000 characters.
    parts = [brief(html.escape(part, quote=False), 3000) for part in (title, text, told) if part]
    blocks = [{"type": "section", "text": {"type": "plain_text", "text": part, "emoji": False}} for part in parts]
    opener = [{"type": "section", "text": {"type": "mrkdwn", "text": f"<{link}|Open in the console>"}}] if link else []
    return {"text": parts[0], "blocks": blocks + opener}


async def _post(url: str, body: bytes, secret: str | None) -> str | None:
    import aiohttp

    headers = {"content-type": "application/json"}
    if secret:
        headers["x-catherd-signature"] = "sha256=" + hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT), trust_env=True) as session,
        session.post(url, data=body, headers=headers, allow_redirects=False) as response,
    ):
        return None if 200 <= response.status < 300 else f"it answered HTTP {response.status}"


def _mail(mark: str, title: str, text: str, server: str, sender: str, recipients: list[str]) -> None:
    from email.message import EmailMessage
    from email.utils import formatdate

    from catherd.tools.mail import open_smtp

    message, url = EmailMessage(), urlsplit(server)
    message["Subject"], message["From"], message["To"] = title, sender, ", ".join(recipients)
    message["Message-ID"], message["Date"] = f"<{mark}@catherd>", formatdate()
    message.set_content(text, cte="quoted-printable")
    host, login = url.hostname or "", (unquote(url.username or ""), unquote(url.password or ""))
    security = "tls" if url.scheme == "smtps" else "none" if host in ("localhost", "127.0.0.1", "::1") else "starttls"
    with open_smtp(host, url.port or (465 if security == "tls" else 587), security, *login, sender, TIMEOUT) as smtp:
        smtp.send_message(message)
