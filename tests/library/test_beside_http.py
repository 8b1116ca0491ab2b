import pytest

from tests.support.script import call
from tests.support.server import MODEL
from turnkeep import Conflict


def test_a_librarys_session_goes_on_over_http(chats, provider, start_server):
    chats.new(system="Be brief.", metadata={"a": 1}, tools=[len_of, "get_date"]).send("one")
    server = start_server(chats.store)
    assert server.client.get("/v1/sessions/s").json()["metadata"] == {"a": 1}
    assert server.send("s", "two").json()["status"] == "completed"
    assert provider.last.texts == ["Be brief.", "one", "OK", "two"]
    assert (provider.last.model, provider.last.tool_names) == ("m", ["get_date"])


def test_an_http_session_goes_on_in_the_library(chats, provider, start_server):
    server = start_server(chats.store)
    server.client.put("/v1/agents/default", json={"tools": ["open_browser"]})
    provider.script(call("open_browser", url="https://example.com"), "Opened.")
    server.send("s", "Open it")
    session = chats.load()
    assert session.resume(session.pending[0].result("done")) == "Opened."
    assert provider.last.model == MODEL
    assert server.texts("s") == ["Open it", None, "done", "Opened."]


def test_an_edit_does_not_wipe_feedback_given_meanwhile(chats, start_server):
    session, http = chats.create(2), start_server(chats.store).client
    last = session.export()["messages"][-1]["id"]
    session.messages[0]["content"] = "edited"
    http.patch(
        f"/v1/sessions/s/messages/{last}", json={"feedback": {"rating": 1}}
    ).raise_for_status()
    with pytest.raises(Conflict):
        session.save()
    session.reload()
    session.messages[0]["content"] = "edited"
    session.save()
    assert chats.load().messages[-1]["feedback"] == {"rating": 1}


def len_of(text: str) -> int:
    return len(text)
