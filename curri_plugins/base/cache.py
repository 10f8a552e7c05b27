"""Results on disk. SQLite gives whole writes after a kill or on a full disk, and lets runs share the file."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from datasets import config as datasets_config

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import digest

_VERSION = 1  # The latest format that changed it, so that releases can share a cache.
_KEYS_PER_QUERY = 500


def default_directory() -> Path:
    return Path(os.environ.get("CURRI_CACHE") or Path(datasets_config.HF_CACHE_HOME, "curri_plugins"))


class Cache:
    """From keys to numbers or texts, in the file `name`.sqlite."""

    def __init__(self, name: str, directory: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(directory or default_directory()).expanduser() / f"{name}.sqlite"

    def get(self, keys: Sequence[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        with self._transaction() as database:
            for start in range(0, len(keys), _KEYS_PER_QUERY):
                some = keys[start : start + _KEYS_PER_QUERY]
                marks = ",".join("?" * len(some))
                found.update(database.execute(f"SELECT key, value FROM results WHERE key IN ({marks})", some))
        return found

    def look_up(self, identity: Any, items: Sequence[Any]) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
        """Each item's key, the results that are stored, and the distinct items that have none; both by key."""
        keys = [digest(identity, item) for item in items]
        known = {} if identity is None else self.get(keys)
        return keys, known, {key: item for key, item in zip(keys, items, strict=True) if key not in known}

    def put(self, results: Mapping[str, Any]) -> None:
        with self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", results.items())

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=600)) as database, database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                files.check_version(version, self.path)
                if not version:
                    database.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value NOT NULL)")
                    database.execute(f"PRAGMA user_version = {_VERSION}")
                yield database
        except (OSError, sqlite3.Error) as error:
            raise CurriError(
                f"The cache {self.path} cannot be used: {error}. Free some space, delete the file if it is "
                "damaged, or choose another folder with cache_dir= or CURRI_CACHE."
            ) from error
