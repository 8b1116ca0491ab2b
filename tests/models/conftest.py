import pytest

from tests.support.listening import Ear, request


@pytest.fixture(params=["chat", "responses"])
def model(request, provider):
    return provider.model(request.param)


@pytest.fixture(params=["plain", "streamed"])
def ear(request):
    return Ear() if request.param == "streamed" else None


@pytest.fixture
def ask(model, ear):
    """One call, in each dialect, plain and streamed."""
    return lambda *messages, **fields: model.complete(request(*messages, **fields), ear)
