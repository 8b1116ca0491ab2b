"""Two server processes on one store, as two Lambdas are."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.http.answers import every_page, ok
from tests.http.processes import serving
from tests.support.provider import FakeProvider, Say


@pytest.fixture(scope="module")
def model():
    with FakeProvider() as provider:
        yield provider


@pytest.fixture(scope="module")
def clients(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    variables = {"OPENAI_BASE_URL": model.url, "TURNKEEP_MODEL": "m"}
    with serving(folder, **variables) as (one, _), serving(folder, **variables) as (other, _):
        yield one, other


def send_at_once(clients, session, texts, **headers):
    def send(number):
        path = f"/v1/sessions/{session}/turns"
        return ok(clients[number % 2].post(path, json={"content": texts[number]}, headers=headers))

    with ThreadPoolExecutor(len(texts)) as pool:
        return list(pool.map(send, range(len(texts))))


def stored(clients, session):
    return [m["content"] for m in every_page(clients[0], f"/v1/sessions/{session}/messages")]


def test_eight_sends_at_once_are_all_stored_and_each_saw_those_before(clients, model):
    model.requests.clear()
    model.default = lambda asked: Say(f"re {asked.text}", delay=0.05)
    texts = [f"m{number}" for number in range(8)]

    turns = send_at_once(clients, "sends", texts)

    history = stored(clients, "sends")
    assert [turn["reply"] for turn in turns] == [f"re {text}" for text in texts]
    assert sorted(history[::2]) == texts
    assert [asked.texts for asked in model.requests] == [history[:n] for n in range(1, 16, 2)]


def test_eight_retries_of_one_key_call_the_model_once(clients, model):
    model.requests.clear()
    model.default = Say("Once", delay=0.3)

    turns = send_at_once(clients, "retries", ["Hi"] * 8, **{"Idempotency-Key": "k"})

    assert turns == [turns[0]] * 8
    assert (len(model.requests), stored(clients, "retries")) == (1, ["Hi", "Once"])
