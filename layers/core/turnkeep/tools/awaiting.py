"""Waiting for async tools from blocking code."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import TypeVar

R = TypeVar("R")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process: a fork inherits no thread.
_is_nested = contextvars.ContextVar("turnkeep_is_nested", default=False)


def wait_for(awaitable: Awaitable[R]) -> R:
    """Await on one lasting loop, since the connections that tools share are bound to theirs."""
    outcome: Future[R] = Future()

    async def settle() -> None:
        _is_nested.set(True)
        try:
            outcome.set_result(await awaitable)
        except BaseException as error:  # noqa: BLE001 - `sys.exit()` must not end the loop
            outcome.set_exception(error)

    if _is_nested.get():  # The lasting loop may be the one that waits here.
        arguments = (asyncio.run, settle())
        threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()
        return outcome.result()
    asyncio.run_coroutine_threadsafe(settle(), _lasting_loop())
    return outcome.result()


def _lasting_loop() -> asyncio.AbstractEventLoop:
    if (process := os.getpid()) not in _loops:
        new = asyncio.new_event_loop()
        if _loops.setdefault(process, new) is new:
            threading.Thread(target=new.run_forever, name="turnkeep-loop", daemon=True).start()
        else:
            new.close()
    return _loops[process]
