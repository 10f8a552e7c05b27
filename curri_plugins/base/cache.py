"""An on-disk cache of results.

SQLite keeps writes atomic if the process is killed or the disk is full, and lets several runs share the file.
"""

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

# The last format version that changed the cache. It can be older than `FORMAT_VERSION`, so that releases can share a
# cache.
_VERSION = 1
_KEYS_PER_QUERY = 500


class Cache:
    """A mapping from keys to numbers or strings, stored in the file `<name>.sqlite`."""

    def __init__(self, name: str, directory: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(directory or _default_directory()).expanduser() / f"{name}.sqlite"

    def get(self, keys: Sequence[str]) -> dict[str, Any]:
        """Return the stored results by key. Keys that have none are omitted."""
        found: dict[str, Any] = {}
        with self._transaction() as database:
            for start in range(0, len(keys), _KEYS_PER_QUERY):
                batch = keys[start : start + _KEYS_PER_QUERY]
                placeholders = ",".join("?" * len(batch))
                found.update(database.execute(f"SELECT key, value FROM results WHERE key IN ({placeholders})", batch))
        return found

    def look_up(self, identity: Any, items: Sequence[Any]) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
        """Return each item's key, the stored results by key, and the distinct uncached items by key.

        `identity` describes what computes the results. If it is None, the cache is not read.
        """
        keys = [digest(identity, item) for item in items]
        known = {} if identity is None else self.get(keys)
        missing = {key: item for key, item in zip(keys, items, strict=True) if key not in known}
        return keys, known, missing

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


def _default_directory() -> Path:
    return Path(os.environ.get("CURRI_CACHE") or Path(datasets_config.HF_CACHE_HOME, "curri_plugins"))
