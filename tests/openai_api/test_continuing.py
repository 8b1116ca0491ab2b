from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.openai_api.conftest import WEATHER, output_of, said
from tests.support.counting import CountingStore
from tests.support.script import Gate, Say, call
from tests.support.server import eventually
from turnkeep.stores import MemoryStore


@pytest.fixture
def api():
    return "chat"


@pytest.fixture
def ask(client, provider):
    provider.default = lambda request: request.text.lower()

    def ask(text, after=None, **more):
        previous = {"previous_response_id": after.id} if after else {}
        return client.responses.create(model="m", input=text, **previous, **more)

    return ask


def session_of(response):
    return response.turnkeep["session_id"]


def test_continuing_the_newest_response_appends_and_instructions_do_not_carry(server, ask):
    first = ask("A", instructions="Rule")
    second = ask("B", first)
    assert (second.previous_response_id, second.instructions) == (first.id, None)
    assert server.provider.last.texts == ["A", "a", "B"]
    assert server.texts(session_of(first)) == ["A", "a", "B", "b"]


def test_continuing_an_older_response_forks(server, ask):
    first = ask("A")
    second = ask("B", first)
    branch = ask("D", ask("C", first))
    assert server.texts(session_of(branch)) == ["A", "a", "C", "c", "D", "d"]
    ask("E", second)
    assert server.provider.last.texts == ["A", "a", "B", "b", "E"]


def test_a_fork_can_begin_between_a_call_and_its_output(provider, ask):
    provider.script(call("get_weather"))
    first = ask("Weather?", tools=[WEATHER])
    for weather in ("Cold", "Warm"):
        ask([output_of(first.output[0], weather)], first, tools=[WEATHER])
        assert provider.last.texts == ["Weather?", "", weather]


@pytest.mark.parametrize("background", [False, True])
def test_two_continuations_at_once_do_not_see_each_other(server, client, ask, background):
    first, gate = ask("A"), Gate()
    server.provider.script(Say("b", gate=gate))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(ask, "B", first)
        gate.wait_for_arrival()
        quick = ask("C", first, background=background)
        eventually(lambda: client.responses.retrieve(quick.id).status == "completed")
        gate.open()
    assert server.texts(session_of(slow.result())) == ["A", "a", "B", "b"]
    assert server.texts(session_of(quick)) == ["A", "a", "C", "c"]


def test_a_refused_fork_leaves_no_session(server, ask):
    first = ask("A")
    ask("B", first)
    with pytest.raises(openai.BadRequestError, match="call_id"):
        ask([{"type": "function_call_output", "call_id": "nobody", "output": "x"}], first)
    assert len(server.client.get("/v1/sessions").json()["data"]) == 1


def test_a_first_system_message_outlasts_the_window(server, client, ask):
    server.client.put("/v1/agents/default", json={"context_window_size": 1})
    first = ask([{"role": "system", "content": "Rule"}, {"role": "user", "content": "A"}])
    ask("C", ask("B", first), instructions="More")
    assert server.provider.last.texts == ["Rule\n\nMore", "B", "b", "C"]
    assert said(client.responses.input_items.list(first.id, order="asc")) == ["Rule", "A"]


def test_a_response_says_what_the_window_left_out_and_truncation_can_be_disabled(server, ask):
    server.client.put("/v1/agents/default", json={"context_window_size": 0})
    second = ask("B", ask("A"))
    assert (server.provider.last.texts, second.turnkeep["rounds_left_out"]) == (["B"], 1)
    ask("C", second, truncation="disabled")
    assert server.provider.last.texts == ["A", "a", "B", "b", "C"]


def test_appends_forks_and_unstored_turns_work_on_dynamodb(start_server, dynamo_store, provider):
    server = start_server(dynamo_store)

    def ask(text, **more):
        return server.client.post("/v1/responses", json={"model": "m", "input": text, **more})

    after_first = {"previous_response_id": ask("A").json()["id"]}
    for text, more in (("B", {}), ("C", {}), ("D", {"store": False})):
        assert ask(text, **after_first, **more).json()["status"] == "completed"
        assert provider.last.texts == ["A", "OK", text]
    assert ask("E", conversation="none").status_code == 404
    assert len(server.client.get("/v1/sessions").json()["data"]) == 2


@pytest.mark.parametrize(
    "previous", ["resp_nonsense", "resp_1_0123456789abcdef_eA", "resp_1_ab__w"]
)
def test_an_unknown_previous_response_is_named(client, previous):
    with pytest.raises(openai.NotFoundError) as refused:
        client.responses.create(model="m", input="Hi", previous_response_id=previous)
    assert refused.value.code == "previous_response_not_found"


@pytest.mark.parametrize("by", ["conversation", "previous_response_id"])
def test_a_turn_costs_the_same_after_a_thousand_rounds(start_server, by):
    store = CountingStore(MemoryStore())
    # A clock that stands still keeps every cache warm.
    server = start_server(store, poll_seconds=3600, clock=lambda: 1_800_000_000)
    server.client.put("/v1/agents/default", json={"context_window_size": 5})

    def cost(rounds):
        items = [{"role": role, "content": "Hi"} for role in ("user", "assistant")] * rounds
        conversation = server.client.post("/v1/conversations", json={"items": items}).json()["id"]
        where = {"conversation": conversation}
        for _ in range(3):
            store.reset()
            made = server.client.post("/v1/responses", json={"model": "m", "input": "Hi", **where})
            where = where if by == "conversation" else {by: made.json()["id"]}
        assert made.json()["turnkeep"]["session_id"] == conversation
        return dict(store.calls), store.read_units, store.write_units

    assert cost(1000) == cost(10)


def test_with_truncation_disabled_a_history_that_is_too_long_is_an_error(server, ask):
    first = ask("word " * 400)
    server.provider.context_limit = 300
    for previous, more in ((first, {"truncation": "disabled"}), (None, {})):
        with pytest.raises(openai.BadRequestError) as refused:
            ask("B" if previous else "word " * 400, previous, **more)
        assert refused.value.code == "context_length_exceeded"
    assert ask("B", first).turnkeep["rounds_left_out"] == 1
    assert len(server.client.get("/v1/sessions").json()["data"]) == 1
