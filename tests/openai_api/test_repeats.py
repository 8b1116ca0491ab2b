"""`instructions` and `tools`, which a client sends again with every request."""

import pytest

from tests.openai_api.conftest import WEATHER
from tests.support.counting import CountingStore
from tests.support.server import eventually
from tests.support.stores import dump
from turnkeep.stores import MemoryStore

RULES = "Be kind. " * 250


@pytest.fixture
def api():
    return "chat"


@pytest.mark.parametrize("by", ["conversation", "previous_response_id"])
def test_repeating_them_costs_no_more_writes_than_a_native_turn(start_server, by):
    store = CountingStore(MemoryStore())
    server = start_server(store, poll_seconds=3600, clock=lambda: 1_800_000_000)
    where = {"conversation": server.client.post("/v1/conversations").json()["id"]}
    for _ in range(3):
        store.reset()
        server.send("native", "Hi")
        native = store.write_units
        store.reset()
        body = {"model": "m", "input": "Hi", "instructions": RULES, "tools": [WEATHER], **where}
        headers = {"x-stainless-retry-count": "0"}
        made = server.client.post("/v1/responses", json=body, headers=headers).json()
        where = where if by == "conversation" else {by: made["id"]}
    assert store.write_units <= 1.2 * native


@pytest.mark.parametrize("rules", [RULES, RULES * 20], ids=["item", "blob"])
@pytest.mark.parametrize("background", [False, True])
def test_they_stay_until_the_last_response_that_has_them_is_deleted(
    server, client, rules, background
):
    asked = {"model": "m", "input": "Hi", "conversation": client.conversations.create().id}
    asked |= {"instructions": rules, "tools": [WEATHER], "background": background}
    made = [client.responses.create(**asked) for _ in range(2)]
    other = client.responses.create(**asked | {"instructions": "Be brief. " * 50})
    eventually(lambda: client.responses.retrieve(other.id).status == "completed")
    for response in made:
        again = client.responses.retrieve(response.id)
        assert again.instructions == response.instructions == rules
        assert again.tools == response.tools != []
        client.responses.delete(response.id)
    eventually(lambda: "Be kind." not in str(dump(server.store)))
    assert client.responses.retrieve(other.id).tools == other.tools


def test_a_fork_keeps_its_own(client):
    first = client.responses.create(model="m", input="A")
    asked = {"model": "m", "input": "B", "previous_response_id": first.id, "instructions": RULES}
    appended, forked = client.responses.create(**asked), client.responses.create(**asked)
    client.conversations.delete(appended.turnkeep["session_id"])
    *_, last = client.responses.retrieve(forked.id, stream=True)
    assert last.response.instructions == RULES
