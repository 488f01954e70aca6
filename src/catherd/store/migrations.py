"""Migrations: the files in `schema/`, applied in the order of their names. A released one never changes."""

from collections.abc import Mapping
from pathlib import Path

from catherd.spec.errors import StoreError
from catherd.store.database import Transaction

MIGRATIONS = {path.stem: path for path in sorted(Path(__file__).with_name("schema").glob("*.sql"))}


def applied(tx: Transaction) -> set[str]:
    return {name for (name,) in tx.execute("SELECT name FROM migrations")}


def migrate(tx: Transaction, types: Mapping[str, str]) -> None:
    """Bring the store up to date. `types` spells the few words that differ between databases."""
    tx.lock("migrations")
    tx.execute("CREATE TABLE IF NOT EXISTS migrations (name TEXT PRIMARY KEY)")
    done = applied(tx)
    if newer := done - MIGRATIONS.keys():
        raise StoreError(f"the store was written by a newer version ({max(newer)}); upgrade catherd")
    for name in sorted(MIGRATIONS.keys() - done):
        for statement in filter(str.strip, MIGRATIONS[name].read_text().format_map(types).split(";")):
            tx.execute(statement)
        tx.execute("INSERT INTO migrations VALUES (?)", name)
