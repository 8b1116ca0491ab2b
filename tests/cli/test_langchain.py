import json

import pytest
from langchain_core import messages as lc
from langchain_core.load import dumpd

from tests.cli.test_importing import bare

PIXEL = "iVBORw0KGgo="
CALL = {"name": "add", "args": {"a": "é"}, "id": "c1"}
HISTORY = [
    lc.SystemMessage("Be brief."),
    lc.HumanMessage("Hi", name="ada"),
    lc.AIMessage("", tool_calls=[CALL]),
    lc.ToolMessage("3", tool_call_id="c1"),
    lc.AIMessageChunk("It is 3."),
    lc.ChatMessage("Thanks", role="user"),
    lc.AIMessage("Bye", response_metadata={"model_name": "old"}),
]
FORMS = {
    "message_to_dict": lc.message_to_dict,
    "text": lambda message: json.dumps(lc.message_to_dict(message)),
    "model_dump": lambda message: message.model_dump(),
    "dumpd": dumpd,
}


def imported(cli, *messages):
    cli.load({"id": "s", "messages": lc.messages_to_dict(messages)})
    return cli.exported()[0]["messages"]


@pytest.mark.parametrize("form", FORMS)
def test_each_stored_form_becomes_what_langchain_would_send(cli, form):
    cli.load({"SessionId": "s", "History": [FORMS[form](message) for message in HISTORY]})

    (stored,) = cli.exported()
    expected = lc.convert_to_openai_messages(HISTORY[1:])
    expected[1]["content"] = None
    expected[1]["tool_calls"][0]["function"]["arguments"] = '{"a":"é"}'
    assert (stored["system"], bare(stored["messages"])) == ("Be brief.", expected)
    assert stored["messages"][-1]["metadata"]["langchain"]["response_metadata"] == {
        "model_name": "old"
    }


def test_a_redis_list_is_not_taken_backwards(cli):
    redis = "".join(f"{FORMS['text'](message)}\n" for message in reversed(HISTORY))

    refused = cli("sessions", "import", "--id", "s", input=redis, code=1)
    cli("sessions", "import", "--id", "s", "--newest-first", input=redis)

    assert "--newest-first" in refused.stderr
    assert cli.texts("s") == ["Hi", None, "3", "It is 3.", "Thanks", "Bye"]


def test_a_history_that_starts_with_a_greeting_can_be_vouched_for(cli):
    file = json.dumps(lc.messages_to_dict([lc.AIMessage("Welcome"), lc.HumanMessage("Hi")]))

    cli("sessions", "import", "--id", "s", "--oldest-first", input=file)

    assert cli.texts("s") == ["Welcome", "Hi"]


def test_content_blocks_become_parts(cli):
    message = lc.HumanMessage(
        [
            "Look",
            {"type": "image", "base64": PIXEL, "mime_type": "image/png"},
            {"type": "image", "source_type": "base64", "data": PIXEL, "mime_type": "image/png"},
            {
                "type": "image",
                "source": {"type": "base64", "data": PIXEL, "media_type": "image/png"},
            },
            {"type": "image", "url": "https://example.com/a.png"},
            {"type": "audio", "base64": PIXEL, "mime_type": "audio/wav"},
            {"type": "file", "base64": PIXEL, "mime_type": "application/pdf", "filename": "a.pdf"},
        ]
    )

    assert bare(imported(cli, message)) == lc.convert_to_openai_messages([message])


def test_old_calls_and_reasoning_leave_a_session_that_can_go_on(cli, model):
    function = {"name": "add", "arguments": "{}"}
    blocks = [{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", "id": "c1", "input": {}}]
    stored = imported(
        cli,
        lc.HumanMessage("Hi"),
        lc.AIMessage("", additional_kwargs={"function_call": function}),
        lc.FunctionMessage("3", name="add"),
        lc.AIMessage(blocks, tool_calls=[CALL]),
        lc.ToolMessage("4", tool_call_id="c1", artifact="x" * 20_000),
    )

    cli("chat", "--session", "s", input="And?\n")

    assert stored[1]["tool_calls"][0]["function"] == function
    assert [m["content"] for m in model.last.messages if m["role"] == "tool"] == ["3", "4"]
    assert not model.refused


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"type": "remove", "data": {}}, "not `remove`"),
        ({"type": "ai", "data": 3}, "wrong type"),
        ({"type": "ai", "data": {"content": [{"type": "video"}]}}, "content[0].type"),
    ],
)
def test_what_has_no_counterpart_is_refused_by_name(cli, message, cause):
    assert cause in cli.load({"id": "s", "messages": [message]}, code=1).stderr
