"""Remembering what was read, for a few seconds."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

Clock: TypeAlias = Callable[[], float]

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Cache(Generic[K, V]):
    """Up to `size` values, each for `seconds`. Safe to share between threads."""

    def __init__(self, seconds: float, clock: Clock, size: int = 1024) -> None:
        self._seconds = seconds
        self._clock = clock
        self._size = size
        self._entries: dict[K, tuple[float, V]] = {}
        self._changes = 0
        self._lock = threading.Lock()

    def held(self, keys: Sequence[K]) -> dict[K, V]:
        """The values that are still fresh."""
        now = self._clock()
        entries = ((key, self._entries.get(key)) for key in keys)
        return {k: e[1] for k, e in entries if e and 0 <= now - e[0] < self._seconds}

    def get(self, key: K, load: Callable[[], V]) -> V:
        """The fresh value, or else what `load` gives."""
        return self.get_many([key], lambda _: {key: load()})[key]

    def get_many(self, keys: Sequence[K], load: Callable[[list[K]], Mapping[K, V]]) -> dict[K, V]:
        """Fresh values, with one call of `load` for the rest. It may leave keys out."""
        found = self.held(keys)
        if missing := [key for key in dict.fromkeys(keys) if key not in found]:
            changes, read_at = self._changes, self._clock()
            loaded = load(missing)
            found.update(loaded)
            with self._lock:
                # What was read while a write went by may be the value from before it.
                if changes == self._changes:
                    for key, value in loaded.items():
                        self._keep(key, read_at, value)
        return found

    def forget(self, key: K) -> None:
        """Drop a value, after its source has changed."""
        with self._lock:
            self._changes += 1
            self._entries.pop(key, None)

    def _keep(self, key: K, read_at: float, value: V) -> None:
        self._entries.pop(key, None)
        self._entries[key] = (read_at, value)
        if len(self._entries) > self._size:
            del self._entries[next(iter(self._entries))]
