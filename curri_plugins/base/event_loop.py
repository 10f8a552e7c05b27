"""One event loop in a background thread, for async judges and for requests to servers.

The loop has its own thread because a notebook's thread already runs one. There is only one loop because a client or a
semaphore works only in the loop that first used it.
"""

import asyncio
import functools
import os
import threading
from collections.abc import Awaitable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


def wait_for(work: Awaitable[Result]) -> Result:
    """Run `work` in the background loop and return its result. Ctrl-C cancels the work."""

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await work, None
        except (KeyboardInterrupt, SystemExit) as stop:  # Either would stop the loop permanently.
            return None, stop

    future = asyncio.run_coroutine_threadsafe(outcome(), _loop(os.getpid()))
    try:
        result, stop = future.result()
    finally:
        future.cancel()
    if stop is not None:
        raise stop
    return result


@contextmanager
def entered(manager: AbstractAsyncContextManager[Any]) -> Iterator[None]:
    """Enter an async context manager from synchronous code."""
    wait_for(manager.__aenter__())
    try:
        yield
    except BaseException as error:
        wait_for(manager.__aexit__(type(error), error, error.__traceback__))
        raise
    wait_for(manager.__aexit__(None, None, None))


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """Return the loop of a process. A forked process inherits its parent's loop, but not the thread that runs it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="curri-event-loop", daemon=True).start()
    return loop
