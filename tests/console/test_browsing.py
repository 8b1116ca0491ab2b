"""The session list, long sessions, the inspector, and other ways in than a mouse."""

from playwright.sync_api import expect

from tests.support.server import eventually


def test_sessions_come_a_page_at_a_time_newest_first(console, seed):
    for number in range(35):
        seed(f"s{number}", title=f"Chat {number}.")
    expect(console.open().sessions).to_have_count(30)
    console.button("More sessions").click()
    expect(console.sessions).to_contain_text([f"Chat {n}." for n in reversed(range(35))])
    expect(console.button("More sessions")).to_be_hidden()


def test_a_session_with_an_odd_id_is_renamed_and_deleted(console, server, seed):
    seed("会话 1#&+%41?", rounds=1)
    console.open().sessions.click()
    console.button("Rename session").click()
    console.page.keyboard.type("Plans")
    console.page.keyboard.press("Enter")
    expect(console.sessions).to_contain_text(["Plans"])
    console.button("Delete session").click()
    console.page.keyboard.press("Escape")
    assert [s["title"] for s in server.client.get("/v1/sessions").json()["data"]] == ["Plans"]
    console.button("Delete session").click()
    console.button("Delete").click()
    expect(console.page.get_by_role("heading", level=1)).to_have_text("New session")
    expect(console.sessions).to_have_count(0)
    assert server.client.get("/v1/sessions").json()["data"] == []


def test_coming_back_lists_what_was_begun_elsewhere(console, seed):
    seed("first", rounds=1)
    expect(console.open().sessions).to_have_count(1)
    seed("second", title="From the phone")
    console.come_back()
    expect(console.sessions).to_contain_text(["From the phone", "q1"])


def test_each_session_keeps_its_draft(console, seed):
    seed(rounds=1)
    console.open().box.fill("For a new one")
    console.sessions.click()
    expect(console.box).to_have_value("")
    console.page.get_by_role("link", name="New session").click()
    expect(console.box).to_have_value("For a new one")


def test_a_session_that_is_gone_is_named_in_an_error(console):
    expect(console.open("lost").alert).to_contain_text("lost")


def test_a_long_session_opens_at_its_end_and_reads_back_on_demand(console, seed, gateway):
    seed(rounds=10_000)
    console.open("s", url=gateway.url)
    expect(console.replies.last).to_be_in_viewport()
    expect(console.questions).to_have_text([f"q{n}" for n in range(9991, 10_001)])
    assert sum("/messages" in path for path in gateway.paths) == 1
    console.page.get_by_role("region", name="Conversation").press("Home")
    expect(console.questions).to_have_text([f"q{n}" for n in range(9941, 10_001)])
    console.send("More")
    expect(console.replies.last).to_have_text("OK")
    console.wait_until_idle()
    expect(console.questions).to_have_count(61)
    expect(console.replies.last).to_be_in_viewport()


def test_the_inspector_shows_what_the_model_then_gets(console, provider, seed):
    seed(rounds=5, system="Be brief.", context_window_size=2)
    shown = console.open("s").inspector.locator(".shown .excerpt")
    expect(shown).to_have_text(foretold := ["Be brief.", "q4", "a4", "q5", "a5"])
    expect(console.inspector).to_contain_text("Out of the windowRounds 1–3")
    expect(console.page.locator(".edge + .round")).to_contain_text("q4")
    console.send("q6")
    expect(console.inspector).to_contain_text("Out of the windowRounds 1–4")
    assert provider.last.texts == [*foretold, "q6"]


def test_the_chart_shows_the_users_own_usage(console, server):
    total = server.send("s").json()["usage"]["total_tokens"]
    server.send("s", client=server.as_user("ann"))
    eventually(lambda: server.client.get("/v1/usage").json()["turns"] == 2)
    expect(console.open().inspector).to_contain_text(f"{total} tokens in 1 turn")
    expect(console.inspector.get_by_role("img", name=f"{total} tokens, 1 turn")).to_be_visible()


def test_the_keyboard_reaches_every_control_and_each_has_a_name(console, seed):
    seed(rounds=1)
    expect(console.open("s").inspector.locator(".shown")).to_be_visible()
    names = set()
    for _ in range(30):
        console.page.keyboard.press("Tab")
        names.add(console.page.evaluate("(e = document.activeElement).ariaLabel ?? e.textContent"))
    assert {"Message", "Send", "Attach images", "Edit", "Regenerate", "Fork from here"} <= names
    assert {"New session", "Rename session", "Delete session", "Sign out"} <= names
    assert "" not in names


def test_a_phone_gets_one_pane_at_a_time_and_no_sideways_scroll(new_console, provider, seed):
    seed(rounds=1)
    provider.script(f"```\n{'wide ' * 80}\n```\n{'w' * 300}")
    phone = new_console(viewport={"width": 360, "height": 700}, is_mobile=True, has_touch=True)
    phone.open().button("Sessions").tap()
    phone.sessions.tap()
    phone.expect_chat(["q1"], ["a1"])
    phone.box.fill("Go")
    phone.button("Send").tap()
    expect(phone.replies).to_have_count(2)
    widths = "[document.body, document.getElementById('scroller')].map(node => node.scrollWidth)"
    assert phone.page.evaluate(widths) == [360, 360]
    phone.button("Context and usage").tap()
    expect(phone.inspector).to_contain_text("In the window")
    expect(phone.box).to_be_hidden()
    phone.button("Close context and usage").tap()
    expect(phone.box).to_be_visible()


def test_the_editor_opens_in_sight(new_console, seed):
    seed(messages=[{"role": "user", "content": "Go"}, {"role": "assistant", "content": "a\n" * 20}])
    phone = new_console(viewport={"width": 360, "height": 700}, is_mobile=True, has_touch=True)
    phone.open("s").button("Edit").tap()
    two_frames = "async () => { for (const _ of [1, 2]) await new Promise(requestAnimationFrame) }"
    phone.page.evaluate(two_frames)
    expect(phone.page.get_by_label("Edited message")).to_be_in_viewport(ratio=0.9)


def test_colours_follow_the_system(console):
    body = console.open().page.locator("body")
    expect(body).to_have_css("background-color", "rgb(255, 255, 255)")
    console.page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", "rgb(23, 25, 26)")
