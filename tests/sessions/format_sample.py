"""Fills a store with every kind of record, and writes it out as text.

When `stores.protocol.FORMAT` rises, run `python -m tests.sessions.format_sample` to add a sample
of the new format. The older samples stay as they are.
"""

import json
from pathlib import Path

from tests.support.backends import TENANT, USER, App, Clock
from tests.support.conversations import calling, image, result, rounds, user
from tests.support.issuer import FakeIssuer
from tests.support.scripted import Fail, Say, call
from tests.support.stores import dump
from turnkeep.accounts.issuers import IssuerConfig
from turnkeep.accounts.limits import Limit
from turnkeep.accounts.providers import ProviderConfig
from turnkeep.core import history, listing, sessions
from turnkeep.core.storage import erasure
from turnkeep.core.turns.follow import get_turn
from turnkeep.stores.protocol import FORMAT

SAMPLES = Path(__file__).with_name("formats")
KEY = "a-key-for-the-format-sample-only"


def view(app, turns):
    """All that the API shows of the store. `turns` are pairs of a session and a turn's id."""
    backend, deployment = app.backend, app.deployment
    listed = listing.list_sessions(backend, TENANT, USER).data
    return {
        "sessions": [session.to_dict(backend) for session in listed],
        "messages": [app.messages(session.head.address.id) for session in listed],
        "turns": [get_turn(backend, app.address(name), id_).to_dict() for name, id_ in turns],
        "agents": {name: a.given() for name, a in deployment.agents.export(TENANT).items()},
        "providers": list(deployment.providers.list()),
        "tools": list(deployment.toolbox.grants(TENANT)),
        "issuers": [each.url for each in deployment.authenticator.issuers.list(TENANT)],
        "limit": deployment.meter.limits.get_user(TENANT, USER).given(),
        "usage": deployment.meter.report(TENANT).to_dict(),
    }


def _set_up_accounts(app):
    deployment, auth = app.deployment, app.deployment.authenticator
    auth.keys.register(TENANT, KEY)
    with FakeIssuer() as issuer:
        auth.issuers.add(TENANT, IssuerConfig(url=issuer.url, audience="chat"))
    deployment.providers.add("other", ProviderConfig(base_url="http://127.0.0.1:9/v1"))
    deployment.meter.limits.set_user(TENANT, USER, Limit(turns_per_minute=100))
    deployment.toolbox.add(TENANT, "stock-function", name="stock", description="Count stock.")
    app.agent(system="Be brief.", tools=[{"name": "pick", "client": True}])
    app.agent("long", summary={"trigger": {"rounds": 3}, "keep": {"rounds": 1}})
    return auth.tokens.mint(auth.authenticate(KEY), USER, agents=["default"]).token


def _converse(app):
    backend, at = app.backend, app.address
    own = {"title": "旅行", "metadata": {"price": 0.1}, "settings": {"ttl_seconds": 3600}}
    messages = [user([image(33_000)]), calling("a"), result("a"), *rounds(2)]
    sessions.create(backend, at("edited"), messages=messages, created=10**15, **own)
    *_, question, answer = (message["id"] for message in app.messages("edited"))
    history.remove(backend, at("edited"), question)
    history.edit(backend, at("edited"), answer, {"feedback": "up"})

    sessions.create(backend, at("long"), agent="long", messages=rounds(3))
    app.model.script("a4", "The summary.")
    app.send("q4", "long")
    app.work()

    app.model.script(Say("Hello there", reasoning="Hm."), Fail(500), call("pick"))
    streamed = app.start("hi", "streamed", key="streamed")
    list(streamed.events())
    turns = [("streamed", streamed.id)]
    turns += [(name, app.send("hi", name, key=name).record.id) for name in ("failed", "waits")]
    turns.append(("queued", app.start("hi", "queued", background=True).id))

    for name, owner in (("deleted", USER), ("erased", "bob")):
        sessions.create(backend, at(name, owner), messages=[user("gone")])
    sessions.delete(backend, at("deleted"))
    erasure.erase(backend, TENANT, "bob")
    return turns


def main():
    app = App(clock=Clock())
    token, turns = _set_up_accounts(app), _converse(app)
    items, blobs = dump(app.store)
    header = {"now": app.clock(), "token": token, "turns": turns, "view": view(app, turns)}
    lines = [header, {name: data.decode() for name, data in blobs.items()}, *items]
    SAMPLES.mkdir(exist_ok=True)
    with open(SAMPLES / f"{FORMAT}.jsonl", "x", encoding="utf-8") as file:
        file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


if __name__ == "__main__":
    main()
