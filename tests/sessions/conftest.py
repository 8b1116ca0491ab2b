import pytest

from tests.support.backends import App, Clock


@pytest.fixture
def app(store):
    """A deployment on each kind of store."""
    return App(store, clock=Clock())


@pytest.fixture
def memory_app():
    """For behaviour that no store can change."""
    return App(clock=Clock())
