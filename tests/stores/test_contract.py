import pytest

from turnkeep.stores import MemoryStore
from turnkeep.stores.contract import StoreContract


class TestSqliteAndDynamo(StoreContract):
    pass


class TestMemory(StoreContract):
    @pytest.fixture
    def store(self):
        return MemoryStore()
