"""`send_email`, over SMTP."""

import re
import smtplib
import ssl
from contextlib import closing, suppress
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate, parseaddr
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from catherd.spec.errors import NotDone, describe
from catherd.spec.tool import Tool, ToolContext, tool
from catherd.spec.toolkinds import SendEmail
from catherd.tools.declared import configured

TIMEOUT = 60.0
PORTS = {"starttls": 587, "tls": 465, "none": 25}
# No `%`, `!` or quotes: some servers read a second address out of those.
_ADDRESS = re.compile(r"(?!.*=\?)[A-Za-z0-9_.+'=&#-]{1,64}@[A-Za-z0-9-]{1,63}(\.[A-Za-z0-9-]{1,63}){0,10}")


def tools(name: str, declared: SendEmail, folder: Path) -> list[Tool]:
    def send_email(
        to: Annotated[list[str], Field(min_length=1, max_length=50)],
        subject: Annotated[str, Field(max_length=500)],
        body: str,
        context: ToolContext,
    ) -> Any:
        """Send a plain-text email."""
        return send(declared, to, subject, body, context)

    return [configured(tool(send_email, effect="once", timeout=TIMEOUT), name, declared)]


def send(declared: SendEmail, to: list[str], subject: str, body: str, context: ToolContext) -> dict[str, Any]:
    """Everything before the message's last byte can fail with nothing sent. So can a plain no after it."""
    keys = ("host", "port", "user", "password", "sender", "recipients")
    given = context.bench.workshop.settings({key: getattr(declared, key) for key in keys})
    for address in to:
        if not _ADDRESS.fullmatch(address):
            raise NotDone(f"{address[:200]!r} is not a plain address, such as ada@example.com")
        if not any(fnmatchcase(address.lower(), pattern.lower()) for pattern in given["recipients"]):
            raise NotDone(f"{address} is not among the allowed recipients: {', '.join(given['recipients'])}")
    if len(f"{subject}.".splitlines()) > 1 or "=?" in subject:
        raise NotDone("the subject is one line of plain text")
    sender = parseaddr(given["sender"])[1]
    message_id = f"<{context.idempotency_key}@{sender.rpartition('@')[2]}>"
    timeout, is_sending = (declared.timeout or TIMEOUT) / 3, False
    try:
        message = EmailMessage(SMTP.clone(cte_type="7bit"))
        headers = {"From": given["sender"], "To": ", ".join(to), "Subject": subject, "Message-ID": message_id}
        for header, value in (headers | {"Date": formatdate(localtime=True)}).items():
            message[header] = value
        message.set_content(body)
        data = message.as_bytes()
        with closing(_connect(declared, given, timeout)) as server:
            _expect(server.mail(sender))
            for address in to:  # all of them or none
                _expect(server.rcpt(address))
            is_sending = True
            _expect(server.data(data))
            with suppress(OSError):
                server.quit()
    except smtplib.SMTPResponseException as error:
        if is_sending and not 400 <= error.smtp_code < 600:
            raise
        reason = error.smtp_error.decode(errors="replace") if isinstance(error.smtp_error, bytes) else error.smtp_error
        raise NotDone(f"the mail server refused it: {error.smtp_code} {reason}") from None
    except (OSError, ValueError) as error:
        if is_sending:
            raise
        raise NotDone(f"it was not sent: {describe(error)}") from None
    return {"sent": True, "message_id": message_id}


def _connect(declared: SendEmail, given: dict[str, Any], timeout: float) -> smtplib.SMTP:
    host, port = given["host"], int(given["port"] or PORTS[declared.security])
    return open_smtp(host, port, declared.security, given["user"], given["password"], given["sender"], timeout)


def open_smtp(
    host: str, port: int, security: str, user: str | None, password: str | None, sender: str, timeout: float
) -> smtplib.SMTP:
    name = parseaddr(sender)[1].rpartition("@")[2]  # to greet with, in place of this machine's
    if security == "tls":
        server: smtplib.SMTP = smtplib.SMTP_SSL(host, port, name, timeout=timeout, context=ssl.create_default_context())
    else:
        server = smtplib.SMTP(host, port, name, timeout=timeout)
    try:
        if security == "starttls":
            server.starttls(context=ssl.create_default_context())
        server.ehlo_or_helo_if_needed()
        if user:
            server.login(user, password or "")
    except BaseException:
        server.close()
        raise
    return server


def _expect(reply: tuple[int, bytes]) -> None:
    if reply[0] not in (250, 251):
        raise smtplib.SMTPResponseException(*reply)
