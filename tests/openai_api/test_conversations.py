import openai
import pytest

from tests.openai_api.conftest import WEATHER, said
from tests.support.script import Say, call


@pytest.fixture
def api():
    return "chat"


def user(text):
    return {"role": "user", "content": text}


def function_call(call_id):
    return {"type": "function_call", "call_id": call_id, "name": "get_weather", "arguments": "{}"}


def test_a_conversation_is_a_session_from_creation_to_deletion(server, client):
    made = client.conversations.create(items=[user("A")], metadata={"topic": "one"})
    assert client.conversations.retrieve(made.id) == made
    changed = client.conversations.update(made.id, metadata={"topic": "two"})
    (session,) = server.client.get("/v1/sessions").json()["data"]
    assert (session["id"], session["metadata"]) == (made.id, changed.metadata)
    assert changed.metadata == {"topic": "two"}
    assert client.conversations.delete(made.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.responses.create(model="m", input="B", conversation=made.id)
    assert server.client.get("/v1/sessions").json()["data"] == []


@pytest.mark.parametrize("name", ["user123", "a@b.com", "会话 1"])
def test_a_sessions_id_works_as_a_conversations(server, client, provider, name):
    provider.script("One", "Two")
    server.send(name, "A")
    made = client.responses.create(model="m", input="B", conversation={"id": name})
    assert made.conversation.id == name
    assert client.responses.retrieve(made.id).output_text == "Two"
    assert said(client.conversations.items.list(name)) == ["Two", "B", "One", "A"]
    assert server.texts(name) == ["A", "One", "B", "Two"]


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_responses_output_items_are_the_conversations(client, provider):
    provider.script(Say("Looking", calls=[call("get_weather")], phase="commentary"))
    conversation = client.conversations.create().id
    made = client.responses.create(model="m", input="A", tools=[WEATHER], conversation=conversation)
    assert len(made.output) == 2
    for item in made.output:
        stored = client.conversations.items.retrieve(item.id, conversation_id=conversation)
        assert stored.to_dict() == item.to_dict()


@pytest.mark.parametrize("order", ["asc", "desc"])
@pytest.mark.parametrize("limit", [1, 2, 100])
def test_pages_give_every_item_once_even_within_a_message(client, order, limit):
    conversation = client.conversations.create(items=[{"role": "system", "content": "Rule"}]).id
    (prompt,) = client.conversations.items.list(conversation)
    step = [{"role": "assistant", "content": "Looking"}, function_call("a"), function_call("b")]
    added = client.conversations.items.create(conversation, items=[user("A"), *step, user("B")])
    listed = client.conversations.items.list(conversation, order=order, limit=limit)
    expected = [item.id for item in (prompt, *added.data)]
    assert len(expected) == 6
    assert [item.id for item in listed] == expected[:: 1 if order == "asc" else -1]


def test_an_empty_conversation_lists_nothing(client):
    assert list(client.conversations.items.list(client.conversations.create().id)) == []


@pytest.mark.parametrize("index", range(5))
def test_deleting_an_item_removes_only_that_item(client, index):
    step = [{"role": "assistant", "content": "Looking"}, function_call("a"), function_call("b")]
    rule = {"role": "system", "content": "Rule"}
    conversation = client.conversations.create(items=[rule, user("A"), *step]).id
    items = client.conversations.items
    before = list(items.list(conversation, order="asc"))
    gone = before.pop(index)
    assert items.delete(gone.id, conversation_id=conversation).id == conversation
    assert list(items.list(conversation, order="asc")) == before
    with pytest.raises(openai.NotFoundError):
        items.retrieve(gone.id, conversation_id=conversation)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_items_added_one_by_one_are_answered_with_no_input(client, provider):
    conversation = client.conversations.create().id
    outputs = [{"type": "function_call_output", "call_id": c, "output": c.upper()} for c in "ab"]
    for item in (user("Weather?"), function_call("a"), function_call("b"), *outputs):
        client.conversations.items.create(conversation, items=[item])
    assert client.responses.create(model="m", conversation=conversation).output_text == "OK"
    assert [text for text in provider.last.texts if text] == ["Weather?", "A", "B"]
    assert said(client.conversations.items.list(conversation)) == ["OK", "Weather?"]


def test_a_key_makes_one_conversation_and_adds_items_once(client):
    key = {"Idempotency-Key": "k"}
    (conversation,) = {client.conversations.create(extra_headers=key).id for _ in range(2)}
    for _ in range(2):
        client.conversations.items.create(conversation, items=[user("A")], extra_headers=key)
    assert said(client.conversations.items.list(conversation)) == ["A"]


def test_a_messages_native_id_finds_its_item(server, client):
    asked, answer = server.send("s", "A").json()["messages"]
    assert said([client.conversations.items.retrieve(answer["id"], conversation_id="s")]) == ["OK"]
    assert said(client.conversations.items.list("s", after=asked["id"], order="asc")) == ["OK"]
