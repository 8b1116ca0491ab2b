import pytest

from tests.support.lambdas import fake_lambda
from turnkeep import ToolContext


@pytest.fixture
def caller():
    return ToolContext(tenant="acme", user="muzi", session_id="s1", call_key="k1")


@pytest.fixture
def lambdas():
    with fake_lambda() as server:
        yield server
