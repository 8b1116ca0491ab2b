"""Recorded conversations of a real model, replayed turn by turn."""

from collections import deque

from tests.support.backends import App
from tests.support.conversations import airline, bare
from tests.support.script import Call, Fail, Say
from tests.support.scripted import ScriptedModel
from turnkeep.tools import Tool


def replay(recorded, store=None):
    """The history after sending each user message, with the recording as model and tools."""
    system, *messages = recorded
    outputs = deque(m["content"] for m in messages if m["role"] == "tool")
    tools = [
        Tool(lambda **_: outputs.popleft(), name=name, parameters={"type": "object"})
        for name in {m["name"] for m in messages if m["role"] == "tool"}
    ]
    replies = [_say(m) for m in messages if m["role"] == "assistant"]
    model = ScriptedModel(*replies, default=Fail(400, "The recording ends here."), record=False)
    app = App(store, model, tools=tools)
    app.agent(system=system["content"], tools=[tool.name for tool in tools])
    for message in messages:
        if message["role"] == "user":
            app.send([message])
    assert not model.refused
    return bare(app.messages())


def _say(message):
    calls = [
        Call(made["function"]["name"], made["function"]["arguments"], made["id"])
        for made in message.get("tool_calls") or ()
    ]
    return Say(message["content"], calls)


def answered(recorded):
    """A last message that nobody answered fails its turn, which then stores nothing."""
    return recorded[1:-1] if recorded[-1]["role"] == "user" else recorded[1:]


def test_every_airline_conversation_is_stored_as_recorded():
    for conversation in airline():
        recorded = conversation["messages"]
        assert replay(recorded) == answered(recorded), conversation["id"]


def test_one_that_repeats_a_call_id_is_stored_as_recorded_in_dynamodb(dynamo_store):
    def repeats_an_id(messages):
        call_ids = [m["tool_call_id"] for m in messages if m["role"] == "tool"]
        return len(set(call_ids)) < len(call_ids)

    recorded = min(filter(repeats_an_id, (each["messages"] for each in airline())), key=len)
    assert replay(recorded, dynamo_store) == answered(recorded)
