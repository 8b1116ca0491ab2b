from datetime import UTC, datetime

import pytest

from tests.support.counting import CountingStore
from turnkeep.stores import MemoryStore


class Clock:
    """Stands still at noon on 10 March 2100, so that no store sees a `ttl` as past."""

    def __init__(self):
        self.now = datetime(2100, 3, 10, 12, tzinfo=UTC).timestamp()

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def memory():
    with MemoryStore() as store:
        yield store


@pytest.fixture
def counted(memory):
    return CountingStore(memory)
