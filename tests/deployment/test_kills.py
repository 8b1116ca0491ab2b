"""Servers on one table, killed at random while clients send, retry and run tools."""

import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
import pytest

from tests.deployment.programs import eventually, free_port, serving
from tests.support.provider import FakeProvider, Say, call
from turnkeep.stores import DynamoStore

pytestmark = pytest.mark.timeout(300)

SEED, SERVERS, CLIENTS, KILLS = 1, 3, 12, 8
# Fewer than the clients, so that some are shared.
SESSIONS = [f"session-{number}" for number in range(9)]
KEY = "key-of-the-killed-servers"
TOOLS = '''
import os
import time

from turnkeep import tool


@tool
def pay(order: str) -> str:
    """Pay for an order."""
    with open("payments", "a") as payments:
        payments.write(f"{os.getpid()} {order}\\n")
    time.sleep(0.3)
    return "Paid."
'''


def model(request):
    """Pays once for an order, and answers with the message that it was sent."""
    asked = next(m["content"] for m in reversed(request.messages) if m["role"] == "user")
    if asked.startswith("order") and request.messages[-1]["role"] == "user":
        return Say(calls=[call("pay", order=asked)], delay=0.05)
    return Say(f"Done with {asked}", pace=0.03)


class Fleet(ExitStack):
    """`turnkeep serve`, several times over."""

    def __init__(self, folder, environment):
        super().__init__()
        self.folder, self.environment = folder, environment
        self.ports, self.lives = {}, {}
        (folder / "tools.py").write_text(TOOLS)
        (folder / "payments").touch()

    def add(self):
        port = free_port()
        server = serving(
            *(Path(sys.executable).with_name("turnkeep"), "serve", "--port", str(port)),
            *("--table", "killed", "--bucket", "killed", "--api-key", KEY, "--tools", "tools.py"),
            port=port,
            log=self.folder / "log",
            env=self.environment,
            cwd=self.folder,
        )
        life = self.enter_context(ExitStack())
        process = life.enter_context(server)
        self.ports[process], self.lives[process] = port, life

    def replace(self, process):
        assert process.poll() is None, (self.folder / "log").read_text()
        self.lives.pop(process).close()
        del self.ports[process]
        self.add()

    def payments(self):
        return [line.split() for line in (self.folder / "payments").read_text().splitlines()]

    def next_to_pay(self):
        """Wait for a server to start the tool."""
        before = len(self.payments())
        pid, _ = eventually(lambda: self.payments()[before:])[-1]
        return next(process for process in self.ports if process.pid == int(pid))


@dataclass(frozen=True)
class Sent:
    session: str
    text: str
    turn_id: str | None
    tries: int


class Client:
    """Sends to any server, and repeats a message with its key until the answer is final."""

    def __init__(self, number, fleet, http):
        self.number, self.fleet, self.http = number, fleet, http
        self.session = SESSIONS[number % len(SESSIONS)]
        self.choices, self.routing = random.Random(f"{SEED}/{number}"), random.Random(SEED)

    def request(self, method, path, **options):
        port = self.routing.choice(list(self.fleet.ports.values()))
        return self.http.request(method, f"http://127.0.0.1:{port}/v1/sessions{path}", **options)

    def send_until(self, stop):
        sent = []
        while not stop.is_set():
            text = f"{self.choices.choice(['order', 'note'])}-{self.number}-{len(sent)}"
            sent.append(self.send(text, background=self.choices.random() < 0.3))
        return sent

    def send(self, text, **body):
        for tries in range(1, 100):
            with suppress(httpx2.TransportError):
                response = self.request(
                    "POST",
                    f"/{self.session}/turns",
                    headers={"Idempotency-Key": text},
                    json={"content": text, **body},
                )
                answer = response.json()
                if response.is_success:
                    assert body["background"] or answer["reply"] == f"Done with {text}"
                    return Sent(self.session, text, answer["id"], tries)
                assert answer["error"]["code"] in ("interrupted", "session_busy"), answer
                if not answer["error"]["retryable"]:
                    return Sent(self.session, text, None, tries)
            time.sleep(0.05)
        raise AssertionError(f"{text} got no final answer")

    def settled(self, sent):
        def turn_has_ended():
            turn = self.request("GET", f"/{sent.session}/turns/{sent.turn_id}").json()
            return turn["status"] not in ("queued", "running") and turn

        return eventually(turn_has_ended)

    def history(self, session):
        page = self.request("GET", f"/{session}/messages", params={"limit": 1000}).json()
        assert page["next_cursor"] is None
        return page["data"]


def test_nothing_acknowledged_is_lost_or_doubled_and_no_tool_runs_twice(ministack, tmp_path):
    DynamoStore("killed", "killed", endpoint_url=ministack).create()
    chance, stop = random.Random(SEED), threading.Event()
    with (
        FakeProvider(default=model) as provider,
        Fleet(
            tmp_path,
            {
                "AWS_ENDPOINT_URL": ministack,
                "OPENAI_BASE_URL": provider.url,
                "TURNKEEP_MODEL": "m",
                "TURNKEEP_LEASE_SECONDS": "2",
            },
        ) as fleet,
        httpx2.Client(headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as http,
        ThreadPoolExecutor(CLIENTS) as threads,
    ):
        for _ in range(SERVERS):
            fleet.add()
        clients = [Client(number, fleet, http) for number in range(CLIENTS)]
        reader = clients[0]
        for session in SESSIONS:
            assert reader.request("POST", "", json={"id": session, "tools": ["pay"]}).is_success

        sending = [threads.submit(client.send_until, stop) for client in clients]
        try:
            for kill in range(KILLS):
                time.sleep(chance.uniform(0.2, 1.5))
                # Every other kill is aimed at a tool that is under way.
                fleet.replace(fleet.next_to_pay() if kill % 2 else chance.choice(list(fleet.ports)))
        finally:
            stop.set()
        by_client = [future.result() for future in sending]

        acknowledged = [sent for each in by_client for sent in each if sent.turn_id]
        replies = [reader.settled(sent)["reply"] for sent in acknowledged]
        histories = {session: reader.history(session) for session in SESSIONS}
        payments = Counter(order for _, order in fleet.payments())

    messages = [message for history in histories.values() for message in history]
    stored = Counter(m["content"] for m in messages if m["role"] != "tool" and m["content"])
    assert set(stored.values()) == set(payments.values()) == {1}
    assert replies == [f"Done with {sent.text}" for sent in acknowledged]
    assert set(replies) <= stored.keys()
    for client, each in zip(clients, by_client, strict=True):
        texts = [sent.text for sent in each if sent.turn_id]
        assert [m["content"] for m in histories[client.session] if m["content"] in texts] == texts

    calls = [made["id"] for message in messages for made in message.get("tool_calls") or ()]
    results = [message for message in messages if message["role"] == "tool"]
    assert [result["tool_call_id"] for result in results] == calls
    assert payments.keys() <= stored.keys()
    # A kill can cut a request to the model short.
    assert [reason for reason in provider.refused if "JSONDecodeError" not in reason] == []

    # The kills did meet requests and tools.
    assert any(sent.tries > 1 for each in by_client for sent in each)
    assert any(result["content"] != "Paid." for result in results)
