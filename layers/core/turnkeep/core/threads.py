"""Work that runs beside its caller."""

import contextvars
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def spawn(work: Callable[..., R], *arguments: object) -> Future[R]:
    """Start `work` on a thread of its own.

    A pool would not do: a tool that never returns would keep its place there, and would keep
    the process from exiting.
    """
    future: Future[R] = Future()
    context = contextvars.copy_context()

    def run() -> None:
        try:
            future.set_result(context.run(work, *arguments))
        except BaseException as error:  # noqa: BLE001 - raised again by `result()`
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def each(work: Callable[[T], R], items: Iterable[T], width: int = 16) -> list[R]:
    """`work` on every item, `width` at a time, with the results in order."""
    results: list[R] = []
    for first, *rest in batched(items, width):
        others = [spawn(work, item) for item in rest]
        results += [work(first), *(other.result() for other in others)]
    return results


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """`itertools.batched`, which Python 3.11 lacks."""
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch
