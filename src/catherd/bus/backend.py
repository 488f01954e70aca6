"""Which store, broker and Redis a team's settings name."""

from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from catherd.bus.dispatcher import Dispatcher, InProcess
from catherd.bus.shared import Shared
from catherd.spec.errors import UsageError
from catherd.store.database import Database
from catherd.store.sqlite import SQLite

_POSTGRES = ("postgresql://", "postgres://")


class Backend:
    """`path` is the embedded store's file. A team on a shared store has no file there."""

    def __init__(self, store: str, env: Mapping[str, str], folder: Path) -> None:
        store = store.strip() if "://" in store else store
        self.is_shared = store.startswith(_POSTGRES)
        if "://" in store and not self.is_shared and not store.startswith("sqlite:///"):
            raise UsageError(
                f"CATHERD_STORE should be a path, sqlite:///path or postgresql://…, not {store.partition(':')[0]}://…"
            )
        file = "" if self.is_shared else store.removeprefix("sqlite:///")
        self.path = (folder / Path(file or ".catherd/store.db").expanduser()).resolve()
        self._store, self._connections = store, env.get("CATHERD_CONNECTIONS", "").strip() or "8"
        self.broker = _url(env, "CATHERD_BROKER", "amqp")
        self.redis = _url(env, "CATHERD_REDIS", "redis")

    async def open(self, stack: AsyncExitStack, shared: Shared | None = None) -> tuple[Database, Dispatcher]:
        """Connect, and with Redis put its parts into `shared`. The stack closes it all."""
        if not self.is_shared:
            if self.broker or self.redis:
                name = "CATHERD_BROKER" if self.broker else "CATHERD_REDIS"
                raise UsageError(f"{name} needs a store that all machines share; set CATHERD_STORE to postgresql://…")
            return await self._open_file(stack), InProcess()
        if not self._connections.isdecimal() or int(self._connections) < 1:
            raise UsageError(f"CATHERD_CONNECTIONS should be a whole number from 1 up, not '{self._connections}'")
        with _extra():
            from catherd.store.postgres import Postgres

        database = await Postgres.open(self._store, int(self._connections))
        stack.push_async_callback(database.close)
        if not self.broker and not self.redis:
            return database, InProcess()
        # Teams with a database each can share a broker and a Redis.
        [(prefix,)] = await database.read(lambda tx: tx.execute("SELECT 'catherd.' || current_database()"))
        if self.redis and shared:
            with _extra():
                from catherd.bus.redis import sharing

            await stack.enter_async_context(sharing(self.redis, prefix, shared))
        if not self.broker:
            return database, InProcess()
        with _extra():
            from catherd.bus.rabbit import Rabbit

        stack.push_async_callback((rabbit := Rabbit(self.broker, prefix)).close)
        return database, rabbit

    async def _open_file(self, stack: AsyncExitStack) -> Database:
        database = await SQLite.open(self.path)
        stack.push_async_callback(database.close)
        if self.path.parent.name == ".catherd" and not (ignore := self.path.with_name(".gitignore")).exists():
            ignore.write_text("*\n")
        return database


def _url(env: Mapping[str, str], name: str, scheme: str) -> str:
    if (url := env.get(name, "").strip()) and not url.startswith((f"{scheme}://", f"{scheme}s://")):
        raise UsageError(f"{name} should start with {scheme}:// or {scheme}s://")
    return url


@contextmanager
def _extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(f"a cluster needs {error.name}; install catherd with its `cluster` extra") from None
