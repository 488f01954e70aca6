"""Keys and sign-ins. The store holds only hashes of their secrets."""

import hashlib
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from pydantic import ValidationError

from catherd.harness.messages import Account
from catherd.spec.definition import adapter
from catherd.spec.errors import InputError, NotFoundError, UsageError, dotted, unknown
from catherd.spec.limits import Allowance
from catherd.spec.values import decode, encode
from catherd.store.database import Transaction
from catherd.team import Team

SIGN_IN = 12 * 3600
SHORTEST = 24
_SELECT = "SELECT id, owner, role, budget, created, revoked FROM api_keys"
_INSERT = "INSERT INTO api_keys VALUES (?, ?, ?, ?, ?, ?, NULL)"


class Key(msgspec.Struct):
    id: str
    user: str
    role: str
    budget: dict[str, Any]
    created: float
    revoked: float | None

    @property
    def accounts(self) -> list[Account]:
        if not self.budget:
            return []
        allowance = adapter(Allowance).validate_python(self.budget)
        return [Account(id=f"key:{self.id}", label=f"key {self.id}", caps=allowance.caps, per=allowance.per)]


class NewKey(Key):
    secret: str  # shown this once


class Keys:
    def __init__(self, team: Team) -> None:
        self._team = team

    async def create(self, user: str, role: str, budget: Mapping[str, Any] | None = None) -> NewKey:
        if role not in (roles := self._team.definition.access.all_roles):
            raise InputError([f"role: {unknown('role', role, roles)}"])
        if not (user.isprintable() and 0 < len(user) <= 200 and user == user.strip()):
            raise InputError(["user: should be 1 to 200 printable characters, with no space around them"])
        try:
            adapter(Allowance).validate_python(budget := dict(budget or {}))
            stored = encode(budget)
        except ValidationError as invalid:
            raise InputError([f"{dotted(('budget', *e['loc']))}: {e['msg']}" for e in invalid.errors()]) from None
        key_id, secret = secrets.token_hex(6), f"chd_{secrets.token_urlsafe(32)}"

        def work(tx: Transaction) -> NewKey:
            tx.execute(_INSERT, key_id, _hash(secret), user, role, stored, tx.now)
            return NewKey(key_id, user, role, dict(budget), tx.now, None, secret)

        return await self._write(work)

    async def adopt(self, secret: str) -> None:
        """Take an admin key from the settings. A new one replaces the last, and ends its sign-ins."""
        if len(secret) < SHORTEST:
            raise UsageError(f"CATHERD_ADMIN_KEY should have at least {SHORTEST} characters")

        def work(tx: Transaction) -> None:
            tx.lock("keys")
            if not tx.execute("SELECT 1 FROM api_keys WHERE hash = ?", _hash(secret)):
                tx.execute("DELETE FROM api_keys WHERE id = 'settings'")
                tx.execute("DELETE FROM sign_ins WHERE key = 'settings'")
                tx.execute(_INSERT, "settings", _hash(secret), "admin", "admin", b"{}", tx.now)

        await self._write(work)

    async def revoke(self, key_id: str) -> None:
        sql = "UPDATE api_keys SET revoked = coalesce(revoked, ?) WHERE id = ? RETURNING id"
        if not await self._write(lambda tx: tx.execute(sql, tx.now, key_id)):
            raise NotFoundError(f"there is no key '{key_id}'; `catherd keys` lists them")

    async def listed(self) -> list[Key]:
        return await self._read(lambda tx: tx.execute(f"{_SELECT} ORDER BY created"))

    async def find(self, secret: str) -> Key | None:
        sql = f"{_SELECT} WHERE hash = ? AND revoked IS NULL"
        return next(iter(await self._read(lambda tx: tx.execute(sql, _hash(secret)))), None)

    async def is_live(self, key: Key) -> bool:
        return bool(await self._read(lambda tx: tx.execute(f"{_SELECT} WHERE id = ? AND revoked IS NULL", key.id)))

    async def sign_in(self, key: Key) -> str:
        """A secret for a browser's cookie, which is not the key and expires."""
        secret = secrets.token_urlsafe(32)

        def work(tx: Transaction) -> None:
            tx.execute("DELETE FROM sign_ins WHERE expires < ?", tx.now)
            tx.execute("INSERT INTO sign_ins VALUES (?, ?, ?)", _hash(secret), key.id, tx.now + SIGN_IN)

        await self._write(work)
        return secret

    async def signed_in(self, secret: str) -> Key | None:
        sql = f"{_SELECT} WHERE revoked IS NULL AND id = (SELECT key FROM sign_ins WHERE hash = ? AND expires > ?)"  # noqa: S608
        return next(iter(await self._read(lambda tx: tx.execute(sql, _hash(secret), tx.now))), None)

    async def sign_out(self, secret: str) -> None:
        await self._write(lambda tx: tx.execute("DELETE FROM sign_ins WHERE hash = ?", _hash(secret)))

    async def _read(self, work: Callable[[Transaction], list[Any]]) -> list[Key]:
        rows = await self._team.query(work)
        return [Key(key_id, user, role, decode(budget), *times) for key_id, user, role, budget, *times in rows]

    async def _write[T](self, work: Callable[[Transaction], T]) -> T:
        async with self._team.opened() as engine:
            return await engine.database.write(work, sync=True)


def form_token(sign_in: str) -> str:
    """What each form must send back. Another site cannot know it."""
    return _hash(f"form:{sign_in}")


def _hash(secret: str) -> str:
    # The secrets are random and long, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()
