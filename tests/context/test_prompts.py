"""`system`, `prompt` and `variables`."""

import pytest

from tests.support.backends import App
from tests.support.conversations import assistant, image, user
from tests.support.scripted import call
from turnkeep.errors import InvalidRequest
from turnkeep.tools import tool

HISTORY = {"placeholder": "history"}


def test_a_prompt_frames_the_history_which_keeps_what_the_user_typed():
    examples = [user("2+2"), assistant("4")]
    prompt = [*examples, HISTORY, user("Using {notes}: {input}")]
    app = App().agent(system="For {who}.", prompt=prompt, variables={"who": "all", "notes": None})
    app.send("first", variables={"notes": "N1"})
    app.send("second", variables={"notes": "N2", "who": "Ann"})
    assert app.model.last.texts == ["For Ann.", "2+2", "4", "first", "OK", "Using N2: second"]
    assert app.texts() == ["first", "OK", "second", "OK"]


def test_without_input_the_new_message_follows_the_prompt():
    app = App().agent(prompt=[HISTORY, {"role": "system", "content": "Be brief."}])
    app.send("first")
    app.send("second")
    assert app.model.last.texts == ["first", "OK", "Be brief.", "second"]


def test_only_declared_names_are_filled_and_only_once():
    system = 'Reply as {"a": {b}}, {other}, {}, {0} and {{b}}. {c}'
    prompt = [HISTORY, user("{input} / {c}")]
    app = App().agent(system=system, prompt=prompt, variables={"b": "{c}", "c": r"\1{input}"})
    app.send("{b} {input}")
    assert app.model.last.texts == [
        r'Reply as {"a": {c}}, {other}, {}, {0} and {{c}}. \1{input}',
        r"{b} {input} / \1{input}",
    ]


@pytest.mark.parametrize(("given", "named"), [({}, "notes"), ({"notes": "", "note": ""}, "note")])
def test_a_missing_or_undeclared_variable_is_refused_by_name(given, named):
    app = App().agent(system="{notes}", variables={"notes": None})
    with pytest.raises(InvalidRequest, match=f"`{named}`") as refusal:
        app.send("hi", variables=given)
    assert refusal.value.param == f"variables.{named}"
    assert app.model.requests == []


def test_an_image_stays_with_its_templated_message():
    app = App().agent(prompt=[HISTORY, user("Question: {input}")])
    app.send([user([image(40), {"type": "text", "text": "what?"}])])
    assert app.model.last.messages == [
        user([{"type": "text", "text": "Question: what?"}, image(40)])
    ]


def test_each_step_of_a_turn_has_the_same_prompt():
    @tool
    def look():
        """Look."""
        return "seen"

    app = App(tools=[look])
    app.agent(prompt=[HISTORY, user("{a}: {input}")], variables={"a": None}, tools=["look"])
    app.model.script(call("look"))
    app.send("hi", variables={"a": "A"})
    assert [request.texts for request in app.model.requests] == [["A: hi"], ["A: hi", "", "seen"]]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"prompt": [user("{input}")]}, "placeholder"),
        ({"prompt": [HISTORY, HISTORY]}, "placeholder"),
        ({"prompt": [HISTORY, {"role": "human"}]}, r"prompt\[1\].role"),
        ({"variables": {"input": ""}}, "input"),
        ({"variables": {"a b": ""}}, "a b"),
        ({"params": {"previous_response_id": "x"}}, "previous_response_id"),
        ({"context_window_size": -1}, "context_window_size"),
        ({"context_window_size": "10"}, "context_window_size"),
        ({"summary": {"trigger": {"tokens": 1, "rounds": 1}}}, "exactly one"),
        ({"summary": {"prompt": "Summarise."}}, "{messages}"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(settings, named):
    with pytest.raises(InvalidRequest, match=named):
        App().agent(**settings)
