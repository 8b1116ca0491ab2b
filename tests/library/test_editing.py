import copy
import io
import json
import pickle
import random

import pytest
from openai.types.chat import ChatCompletionMessage

from tests.support.counting import CountingStore
from tests.support.scripted import ScriptedModel
from turnkeep import ChatSession, Conflict, InvalidRequest, SessionNotFound
from turnkeep.stores import MemoryStore


def user(text):
    return {"role": "user", "content": text}


def test_create_stores_at_once_and_refuses_an_id_in_use(chats):
    chats.new()
    with pytest.raises(SessionNotFound):
        chats.load()
    chats.create(messages=[{"role": "system", "content": "Be brief."}, user("hi")])
    assert (chats.load().system, chats.texts()) == ("Be brief.", ["hi"])
    with pytest.raises(Conflict, match="in use"):
        ChatSession.create(chats.client, model="m", session_id="s", store=chats.store)


def test_the_list_is_saved_as_it_was_edited(chats, provider):
    session = chats.create(3)
    first = session.messages[0]
    first["content"] = "edited"
    del session.messages[2:4]
    session.messages.append(user("added"))
    assert len(session) == 5
    session.send("hi")
    assert provider.last.texts == ["edited", "a1", "u3", "a3", "added", "hi"]

    first["content"] = "edited twice"
    session.save()
    assert chats.texts() == ["edited twice", "a1", "u3", "a3", "added", "hi", "OK"]
    assert session.title == "edited twice"


def test_an_edit_deep_in_a_message_counts(chats):
    session = chats.create(messages=[user([{"type": "text", "text": "old"}])])
    session.messages[0]["content"][0]["text"] = "new"
    session.messages[0]["feedback"] = {"rating": 1}
    session.save()
    assert chats.load().messages == session.messages
    assert chats.texts() == [[{"type": "text", "text": "new"}]]


def test_a_message_keeps_its_time_when_an_earlier_one_is_edited(chats):
    session = chats.create(2)
    before = [message["created_at"] for message in session.export()["messages"]]
    session.messages[1]["content"] = "edited"
    assert [message["created_at"] for message in session.export()["messages"]] == before


def test_saving_twice_writes_once(chats):
    session = chats.new(store=(counted := CountingStore(chats.store)))
    session.messages.append(user("hi"))
    session.save()
    counted.reset()
    session.save()
    assert (counted.write_units, chats.texts()) == (0, ["hi"])


@pytest.mark.parametrize("window", [0, 1, 25])
def test_save_keeps_the_rounds_that_load_left_unread(chats, window):
    everything = [message["content"] for message in chats.create(30).messages]
    loaded = chats.load(context_window_size=window)
    assert (len(loaded.messages), len(loaded)) == (2 * window, 60)
    loaded.messages = [user(f"new {n}") for n in range(2 * window + 1)]
    loaded.save()
    assert chats.texts() == everything[: 60 - 2 * window] + [m["content"] for m in loaded.messages]


def test_clear_covers_unread_rounds_and_keeps_settings(chats, provider):
    chats.create(5, system="Be brief.", metadata={"a": 1})
    loaded = chats.load(context_window_size=1)
    held = loaded.messages
    loaded.clear()
    assert (held, loaded.is_empty, chats.texts(), loaded.metadata) == ([], True, [], {"a": 1})
    loaded.send("hi")
    assert provider.last.texts == ["Be brief.", "hi"]


CHANGES = {
    "append": lambda session, mark: session.messages.append(user(mark)),
    "edit": lambda session, mark: session.messages[0].update(content=mark),
    "metadata": lambda session, mark: session.metadata.update({mark: 1}),
}


@pytest.mark.parametrize("first", CHANGES)
@pytest.mark.parametrize("second", CHANGES)
def test_the_second_writer_loses_nothing_of_the_first(chats, first, second):
    chats.create(1)
    winner, loser = chats.load(), chats.load()
    CHANGES[first](winner, "won")
    winner.save()
    loser.save()
    CHANGES[second](loser, "lost")
    before = winner.export()
    with pytest.raises(Conflict):
        loser.save()
    assert winner.export() == before

    loser.reload()
    CHANGES[second](loser, "again")
    loser.save()
    assert "again" in str(winner.export())


def test_an_unsaved_session_does_not_replace_a_stored_one(chats):
    late = chats.new()
    late.messages.append(user("late"))
    chats.create(1)
    with pytest.raises(Conflict):
        late.send("hi")
    assert chats.texts() == ["u1", "a1"]


def test_a_bad_message_is_named_and_can_be_mended(chats):
    session = chats.create(2)
    session.messages.append({"role": "robot", "content": "beep"})
    with pytest.raises(InvalidRequest, match=r"messages\[4\].role"):
        session.save()
    session.messages[4]["role"] = "user"
    session.save()
    assert chats.texts()[-1] == "beep"


def test_a_deleted_session_stays_deleted(chats, provider):
    session, stale = chats.create(1, system="Be brief.", metadata={"a": 1}), chats.load()
    session.delete()
    session.delete()
    session.save()
    stale.save()
    with pytest.raises(SessionNotFound):
        stale.send("hi")
    with pytest.raises(SessionNotFound):
        chats.load()

    session.send("afresh")
    assert (provider.last.texts, chats.load().metadata) == (["Be brief.", "afresh"], {})


def test_rewind_and_fork(chats, provider):
    session = chats.create(3, system="Be brief.")
    fork = session.fork("f", through_round=2, user_id="ann")
    session.rewind(1)
    assert [message["content"] for message in session.messages] == chats.texts() == ["u1", "a1"]
    session.delete()
    fork.send("hi")
    assert provider.last.texts == ["Be brief.", "u1", "a1", "u2", "a2", "hi"]
    assert len(chats.load("f", user_id="ann")) == 6


def test_an_export_comes_back_unchanged(chats):
    session = chats.create(1, system="Be brief.")
    session.send("你好")
    session.export(file := io.StringIO())
    exported = session.export()
    assert json.loads(file.getvalue()) == exported
    again = chats.create(session_id="copy", messages=exported["messages"])
    assert again.export()["messages"] == exported["messages"]


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_changes_matches_a_plain_list(chats, seed):
    dice, session, plain = random.Random(seed), chats.create(), []
    for number in range(25):
        new, place = user(f"n{number}"), dice.randrange(len(plain) + 1)
        match dice.choice(["send", "send", "insert", "remove", "rewind", "load", "other", "clear"]):
            case "send":
                plain += [new, {"role": "assistant", "content": session.send(new["content"])}]
            case "other":
                session.save()
                plain += [new, {"role": "assistant", "content": chats.load().send(new)}]
                session.reload()
            case "insert":
                plain.insert(place, new)
                session.messages.insert(place, dict(new))
            case "remove":
                del plain[place : place + 2], session.messages[place : place + 2]
            case "rewind" if starts := [n for n, m in enumerate(plain) if m["role"] == "user"]:
                session.rewind(len(starts) - 1)
                del plain[starts[-1] :]
            case "load":
                session.save()
                session = chats.load()
            case "clear" if number % 3 == 0:
                session.clear()
                plain.clear()
        assert (session.messages, len(session)) == (plain, len(plain))
    session.save()
    assert chats.load().messages == plain


def test_a_new_history_is_not_read_back_until_it_is_asked_for():
    store, messages = CountingStore(MemoryStore()), [user("x" * 2000) for _ in range(200)]
    session = ChatSession.create(ScriptedModel(), model="m", store=store, messages=messages)
    assert (store.read_units < 10, len(session)) == (True, 200)
    assert session.messages == messages


def test_what_is_read_does_not_grow_with_the_session():
    def units(rounds):
        store, model = CountingStore(MemoryStore()), ScriptedModel()
        messages = [user("x" * 200) for _ in range(rounds)]
        whole = ChatSession.create(
            model, model="m", store=store, messages=messages, context_window_size=5
        )
        whole.send(f"{len(whole.messages)} messages have been read")
        store.reset()
        whole.send("hi")
        whole.messages.append(user("appended"))
        whole.save()
        whole.rewind(whole.rounds - 1)
        loaded = ChatSession.load(whole.session_id, model, store=store, context_window_size=5)
        loaded.send(str(len(loaded) > len(loaded.messages)))
        return store.read_units + store.write_units

    assert units(2000) <= units(300) + 2


@pytest.mark.parametrize(
    "edit",
    [
        lambda messages: messages.reverse(),
        lambda messages: messages.sort(key=lambda message: message["role"]),
        lambda messages: (messages.pop(), messages.append(user("other"))),
        lambda messages: (messages.remove(messages[0]), messages.extend([user("other")])),
        lambda messages: messages[0].setdefault("name", "ann"),
        lambda messages: messages[1].pop("content"),
        lambda messages: messages[1].__ior__({"content": "new"}),
        lambda messages: messages[0]["content"].append({"type": "text", "text": "more"}),
    ],
)
def test_every_way_to_change_the_list_is_noticed(edit):
    messages = [user([{"type": "text", "text": "hi"}]), {"role": "assistant", "content": "Hello"}]
    session = ChatSession.create(ScriptedModel(), model="m", messages=messages)
    edit(session.messages)
    edit(messages)
    assert len(session.export()["messages"]) == 2
    session.reload()
    assert session.messages == messages


def test_a_dict_of_the_callers_can_be_changed_after_it_was_saved(chats):
    session, added, parts = chats.create(1), user("added"), [{"type": "text", "text": "a"}]
    session.messages += [added]
    session.messages[0]["content"] = parts
    session.send("hi")
    added["content"] = "changed"
    session.save()
    parts[0]["text"] = "b"
    session.save()
    assert chats.texts() == [[{"type": "text", "text": "b"}], "a1", "changed", "hi", "OK"]


@pytest.mark.parametrize("seed", range(10))
def test_edits_are_noticed_wherever_their_messages_have_moved(seed):
    dice, plain = random.Random(seed), [user(f"u{n}") for n in range(12)]
    session = ChatSession.create(ScriptedModel(), model="m", messages=plain)
    for number in range(30):
        kind, here, there = dice.randrange(6), dice.randrange(-6, 6), dice.randrange(-6, 6)
        for messages in (plain, session.messages):
            if kind == 0:
                messages.insert(here, messages.pop(there))
            elif kind == 1:
                messages[here], messages[there] = messages[there], messages[here]
            elif kind == 2:
                messages.append(messages[here])
            elif kind == 3:
                messages[here:there] = [
                    user(message["content"]) for message in messages[here:there]
                ]
            else:
                messages[here]["content"] = f"edit {number}"
        if dice.random() < 0.7:
            session.save()
            stored = ChatSession.load(session.session_id, ScriptedModel(), store=session.store)
            assert stored.messages == session.messages == plain


def test_a_copy_of_the_list_is_plain_and_apart(chats):
    session = chats.create(1)
    for copied in (copy.deepcopy(session.messages), pickle.loads(pickle.dumps(session.messages))):
        assert (copied, type(copied), type(copied[0])) == (session.messages, list, dict)


def test_assigning_a_list_leaves_the_old_one_as_it_was(chats):
    session = chats.create(1)
    before = session.messages
    session.messages = [user("other")]
    session.save()
    assert chats.texts() == ["other"]
    session.messages = before
    session.save()
    assert chats.texts() == ["u1", "a1"]


@pytest.mark.parametrize("wrong", ["hi", None, user("hi")])
def test_only_a_list_can_be_assigned(wrong):
    session = ChatSession(ScriptedModel(), model="m", messages=[user("kept")])
    with pytest.raises(InvalidRequest, match="must be a list"):
        session.messages = wrong
    assert session.messages == [user("kept")]


def test_the_sdks_message_objects_become_dicts(chats):
    said = ChatCompletionMessage(role="assistant", content="Hello")
    session = chats.new(messages=[user("hi"), said])
    for _ in range(2):
        session.messages.append(said)
        session.save()
    expected = [user("hi"), *[{"role": "assistant", "content": "Hello"}] * 3]
    assert session.messages == chats.load().messages == expected


def test_a_number_that_becomes_a_boolean_is_saved(chats):
    session, other = chats.create(metadata={"paid": 1}), chats.load()
    session.metadata["paid"] = True
    session.save()
    other.reload()
    assert other.metadata["paid"] is True
