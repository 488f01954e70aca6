"""Migrations: the files in `schema/`, applied in the order of their names. A released one never changes."""

import re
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
        text = re.sub(r"--.*", "", MIGRATIONS[name].read_text())
        text = re.sub(r"\b[A-Z]+\b", lambda word: types.get(word[0], word[0]), text).format_map(types)
        for statement in filter(str.strip, text.split(";")):
            tx.execute(statement)
        tx.execute("INSERT INTO migrations VALUES (?)", name)
