import pytest

from tests.support.backends import App, Clock
from tests.turns.stage import Shop


@pytest.fixture
def shop():
    made = Shop()
    yield made
    made.gate.open()


def _app(store, shop, model=None):
    """Its clock stands still, so the short lease only makes the holder look up more often."""
    made = App(store, model, tools=shop.tools, clock=Clock(), lease_seconds=0.4)
    return made.agent(tools=["pay", "slow"])


@pytest.fixture
def app(shop):
    made = _app(None, shop)
    yield made
    assert not made.model.refused


@pytest.fixture
def stored_app(store, shop):
    """On each kind of store."""
    made = _app(store, shop)
    yield made
    assert not made.model.refused


@pytest.fixture(params=["chat", "responses"])
def remote_app(request, provider, shop):
    """With a provider over HTTP, in each dialect."""
    yield _app(None, shop, provider.model(request.param))
    assert not provider.refused
