"""A cache in the store, so that it outlasts the process. The entry that was used longest ago makes room."""

from catherd.store.database import Database, Transaction

MAX_ENTRIES = 10_000
_PUT = (
    "INSERT INTO cache VALUES (?, ?, ?, ?)"
    " ON CONFLICT (key) DO UPDATE SET expires = excluded.expires, used = excluded.used, body = excluded.body"
)
_TRIM = "DELETE FROM cache WHERE used < (SELECT used FROM cache ORDER BY used DESC LIMIT 1 OFFSET ?)"


class StoredCache:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, key: str) -> bytes | None:
        sql = "UPDATE cache SET used = ? WHERE key = ? AND expires > ? RETURNING body"
        rows = await self._database.write(lambda tx: tx.execute(sql, tx.now, key, tx.now))
        return rows[0][0] if rows else None

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        def work(tx: Transaction) -> None:
            tx.lock("cache")
            tx.execute(_PUT, key, tx.now + ttl, tx.now, value)
            tx.execute("DELETE FROM cache WHERE expires <= ?", tx.now)
            tx.execute(_TRIM, MAX_ENTRIES - 1)

        await self._database.write(work)
