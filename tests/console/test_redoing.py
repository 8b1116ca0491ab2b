"""Regenerate, edit and fork, which lose nothing if they do not go through."""

import pytest
from playwright.sync_api import expect

from tests.support.provider import Fail, Gate, Say, call


def histories(client):
    """The texts of each session, by its title."""
    return {
        session["title"]: [
            message["content"]
            for message in client.get(f"/v1/sessions/{session['id']}/messages").json()["data"]
        ]
        for session in client.get("/v1/sessions").json()["data"]
    }


def replace_first_round(console):
    console.button("Edit").first.click()
    console.page.get_by_label("Edited message").fill("new")
    console.page.get_by_role("button", name="Replace").click()


def test_regenerate_replaces_the_last_reply(console, server, seed):
    seed(rounds=2)
    console.open("s").button("Regenerate").click()
    console.expect_chat(["q1", "q2"], ["a1", "OK"])
    assert histories(server.client) == {"q1": ["q1", "a1", "q2", "OK"]}


def test_a_failed_edit_gives_an_api_key_every_round_back(console, server, seed):
    seed(rounds=3)
    before = histories(server.client)
    server.provider.script(Fail(400, "No such model."))
    replace_first_round(console.open("s"))
    expect(console.alert).to_contain_text("No such model.")
    console.expect_chat(["q1", "q2", "q3"], ["a1", "a2", "a3"])
    expect(console.box).to_have_value("new")
    assert histories(server.client) == before


def test_regenerate_spares_a_round_that_was_added_elsewhere(console, server, seed):
    seed(rounds=1)
    console.open("s")
    server.send("s", "q2")
    console.button("Regenerate").click()
    expect(console.alert).to_contain_text("changed elsewhere")
    console.expect_chat(["q1", "q2"], ["a1", "OK"])


def test_an_edit_of_an_earlier_round_goes_to_a_fork(console, server, seed):
    seed(rounds=3)
    console.open("s").button("Edit").nth(1).click()
    console.page.keyboard.type("!")
    console.page.keyboard.press("Enter")
    console.expect_chat(["q1", "q2!"], ["a1", "OK"])
    expect(console.sessions).to_have_count(2)
    assert len(server.texts("s")) == 6


def test_an_edit_can_replace_what_follows(console, server, seed):
    seed(rounds=3)
    console.open("s").button("Edit").first.click()
    console.page.get_by_label("Edited message").fill("new")
    console.button("Replace, and drop 2 later rounds").click()
    console.expect_chat(["new"], ["OK"])
    assert server.texts("s") == ["new", "OK"]


def test_a_fork_opens_and_back_returns_to_its_parent(console, seed):
    seed(rounds=2)
    console.open("s").button("Fork from here").first.click()
    console.expect_chat(["q1"], ["a1"])
    console.page.go_back()
    console.expect_chat(["q1", "q2"], ["a1", "a2"])


@pytest.mark.parametrize("title", [None, "Plans"])
def test_a_failed_edit_gives_a_token_every_round_back(console, server, seed, title):
    seed(rounds=2, client=(ann := server.as_user("ann")), title=title, system="Be brief.")
    before = histories(ann)
    server.provider.script(Fail(400))
    replace_first_round(console.open("s", key=server.new_token("ann", manage=True)))
    expect(console.box).to_have_value("new")
    console.expect_chat(["q1", "q2"], ["a1", "a2"])
    assert histories(ann) == before
    assert ann.get("/v1/sessions/s").json()["system"] == "Be brief."


def test_a_copy_that_was_changed_does_not_take_the_sessions_place(console, server, seed):
    seed(rounds=2, client=(ann := server.as_user("ann")))
    server.provider.script(Say("one", gate=(gate := Gate()), after=1, cut="error"))
    console.open("s", key=server.new_token("ann", manage=True)).button("Regenerate").click()
    expect(console.replies).to_have_text(["a1", "one"])
    (copy,) = {session["id"] for session in ann.get("/v1/sessions").json()["data"]} - {"s"}
    ann.post(f"/v1/sessions/{copy}/clear").raise_for_status()
    gate.open()
    expect(console.box).to_have_value("q2")
    console.expect_chat(["q1"], ["a1"])


def test_a_stopped_regenerate_leaves_the_old_reply_in_a_copy(console, server, seed):
    seed(rounds=1)
    server.provider.script(Say("one two", cut="stall", after=1))
    console.open("s").button("Regenerate").click()
    expect(console.replies).to_have_text(["one"])
    console.button("Stop").click()
    expect(console.sessions.filter(has_text="Earlier: q1")).to_be_visible()
    assert histories(server.client) == {"q1": ["q1", "one"], "Earlier: q1": ["q1", "a1"]}
    console.page.get_by_role("link", name="Open the copy").click()
    console.expect_chat(["q1"], ["a1"])


def test_the_copy_stays_through_a_reload_and_an_approval_and_then_goes(console, server, seed):
    seed(rounds=1, tools=[{"name": "refund", "approval": "user"}])
    server.provider.script(Say(calls=[call("refund", order=7)], gate=(gate := Gate())), "Paid.")
    console.open("s").button("Regenerate").click()
    expect(console.button("Stop")).to_be_visible()
    gate.wait_for_arrival()
    console.page.reload()
    gate.open()
    expect(console.button("Approve")).to_be_visible()
    assert histories(server.client)["Earlier: q1"] == ["q1", "a1"]
    console.wait_until_idle()
    console.button("Approve").click()
    console.expect_chat(["q1"], ["Paid."])
    expect(console.sessions).to_have_count(1)
    assert list(histories(server.client)) == ["q1"]


def test_an_open_editor_does_not_drop_a_round_that_came_since(console, server, seed):
    seed(rounds=1)
    console.open("s").button("Edit").click()
    server.send("s", "q2")
    console.come_back()
    expect(console.replies).to_have_text(["a1", "OK"])
    console.wait_until_idle()
    expect(console.questions.first.get_by_label("Edited message")).to_be_focused()
    console.button("Replace").click()
    expect(console.alert).to_contain_text("changed elsewhere")
    assert histories(server.client) == {"q1": ["q1", "a1", "q2", "OK"]}


def test_an_edit_too_large_for_the_tabs_storage_is_still_sent_in_its_fork(console, seed):
    seed(rounds=1)
    console.open("s").button("Edit").click()
    console.page.evaluate("sessionStorage.filler = 'x'.repeat(5 * 2 ** 20 - 2000)")
    console.page.get_by_label("Edited message").fill(text := "long " * 1000 + "end")
    console.button("Send in a fork").click()
    console.expect_chat([text], ["OK"])
