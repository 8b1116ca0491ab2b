import ssl
import time
from contextlib import ExitStack

import httpx2
import pytest
from openai import OpenAI

from turnkeep import tool

WEATHER = {
    "type": "function",
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    "strict": False,
}
PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK"
    "+kcQAAAABJRU5ErkJggg=="
)

_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def said(page):
    """The text of each message in a list of items."""
    return [item.content[0].text for item in page if item.type == "message"]


def output_of(call, text):
    return {"type": "function_call_output", "call_id": call.call_id, "output": text}


@pytest.fixture(params=["chat", "responses"])
def api(request):
    """The one dialect that the provider speaks."""
    return request.param


@pytest.fixture
def lookups():
    """The order numbers that the server's tool `look_up` has been run with."""
    return []


@pytest.fixture
def clock():
    class Clock:
        ahead = 0

        def __call__(self):
            return time.time() + self.ahead

    return Clock()


@pytest.fixture
def server(start_server, provider, api, lookups, clock):
    @tool
    def look_up(order: str) -> str:
        """Find an order."""
        lookups.append(order)
        return "secret-row"

    provider.only = api
    yield start_server(tools=[look_up], api=api, clock=clock)
    assert not provider.refused


@pytest.fixture
def connect(server):
    """Makes OpenAI clients that refuse any answer which departs from their types."""
    with ExitStack() as stack:

        def connect(key=None, **options):
            client = OpenAI(
                base_url=f"{server.url}/v1",
                api_key=key or server.key,
                http_client=httpx2.Client(verify=_NO_CERTIFICATES, trust_env=False),
                _strict_response_validation=True,
                **{"max_retries": 0, "timeout": 60} | options,
            )
            return stack.enter_context(client)

        yield connect


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def agent(server):
    """Stores the agent `support`, and returns its name."""

    def put(**settings):
        server.client.put("/v1/agents/support", json=settings).raise_for_status()
        return "support"

    return put
