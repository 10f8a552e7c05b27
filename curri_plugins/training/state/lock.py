"""One live run to a folder. The operating system lets go of the lock when its process ends, however that happens."""

from pathlib import Path

import filelock

from curri_plugins.base.errors import CurriError, warn
from curri_plugins.base.files import RUN_FOLDER


class RunLock:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(folder.resolve() / ".lock", timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except (filelock.Timeout, RuntimeError) as error:
            if isinstance(error, NotImplementedError):
                warn(f"The file system of {folder.parent} has no locks, so nothing keeps a second run out of it.")
                return
            owner = folder.parent if folder.name == RUN_FOLDER else folder
            raise CurriError(
                f"Another run is using {owner}, and the two would overwrite each other's files. Give this one "
                "another output_dir, or stop that one's process."
            ) from None

    def release(self) -> None:
        self._lock.release(force=True)
