"""Which store and which dispatcher a team's settings name."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path

from catherd.bus.dispatcher import Dispatcher, InProcess
from catherd.spec.errors import UsageError
from catherd.store.database import Database
from catherd.store.sqlite import SQLite


class Backend:
    def __init__(self, store: str, env: Mapping[str, str], folder: Path) -> None:
        if "://" in store and not store.startswith("sqlite:///"):
            raise UsageError(f"CATHERD_STORE should be a path or sqlite:///path, not {store.partition(':')[0]}://…")
        self.path = (folder / Path(store.removeprefix("sqlite:///") or ".catherd/store.db").expanduser()).resolve()

    async def open(self, stack: AsyncExitStack) -> tuple[Database, Dispatcher]:
        database = await SQLite.open(self.path)
        stack.push_async_callback(database.close)
        if self.path.parent.name == ".catherd" and not (ignore := self.path.with_name(".gitignore")).exists():
            ignore.write_text("*\n")
        return database, InProcess()
