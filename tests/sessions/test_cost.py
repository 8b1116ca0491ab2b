"""What each operation costs in storage and memory as a session grows."""

import tracemalloc

import pytest

from tests.support.backends import App
from tests.support.conversations import assistant, image, rounds, user
from tests.support.counting import CountingStore
from turnkeep.core import history, listing, sessions
from turnkeep.core.export import export_session
from turnkeep.stores import MemoryStore

FLAT = {
    "get": lambda app, at, last: sessions.get(app.backend, at),
    "first page": lambda app, at, last: listing.list_messages(app.backend, at, limit=20),
    "last page": lambda app, at, last: listing.list_messages(app.backend, at, reverse=True),
    "window": lambda app, at, last: app.send("hi", overrides={"context_window_size": 10}),
    "ceiling": lambda app, at, last: app.send("hi", overrides={"max_context_tokens": 500}),
    "append": lambda app, at, last: history.append(app.backend, at, [user("hi")]),
    "edit": lambda app, at, last: history.edit(app.backend, at, last.id, {"content": "new"}),
    "remove": lambda app, at, last: history.remove(app.backend, at, last.id),
    "regenerate": lambda app, at, last: history.rewind(app.backend, at, last.round - 1),
    "rewind to the start": lambda app, at, last: history.rewind(app.backend, at, 0),
    "clear": lambda app, at, last: sessions.clear(app.backend, at),
    "delete": lambda app, at, last: sessions.delete(app.backend, at),
}


def fork(app, messages):
    sessions.fork(app.backend, app.address(), app.address("copy"))


def export(app, messages):
    for _ in export_session(app.backend, sessions.get(app.backend, app.address())):
        pass


def import_(app, messages):
    sessions.create(app.backend, app.address("copy"), messages=messages)


def holding(messages, counted=True):
    store = MemoryStore()
    sessions.create(App(store).backend, App().address(), messages=messages)
    return App(CountingStore(store) if counted else store)


def cost(store):
    return store.read_units + store.write_units + store.index_write_units, store.calls.total()


@pytest.mark.parametrize("operation", FLAT.values(), ids=FLAT)
def test_the_cost_does_not_grow_with_the_session(operation):
    costs = []
    for count in (100, 900):
        app = holding(rounds(count))
        (last,) = listing.list_messages(app.backend, app.address(), reverse=True, limit=1).data
        app.store.reset()
        operation(app, app.address(), last)
        costs.append(cost(app.store))
    # A far round is found by bisection, which takes three more reads in the longer session.
    assert costs[1] == pytest.approx(costs[0], abs=3)


def test_a_round_that_is_too_long_to_show_is_not_read_whole():
    costs = []
    for count in (200, 1800):
        app = holding([user("go"), *[assistant("still going")] * count])
        app.send("hi", overrides={"max_context_tokens": 500})
        assert app.model.last.texts == ["hi"]
        costs.append(cost(app.store))
    assert costs[0] == costs[1]


@pytest.mark.parametrize("operation", [import_, export, fork])
def test_copying_costs_no_more_than_its_length(operation):
    costs = []
    for messages in (rounds(250), rounds(1000)):
        app = holding(messages)
        operation(app, messages)
        costs.append(cost(app.store))
    (small_units, small_calls), (units, calls) = costs
    assert 3 * small_units < units < 4.2 * small_units
    assert calls <= 4 * small_calls


@pytest.mark.parametrize("operation", [import_, export, fork])
@pytest.mark.parametrize("large", [False, True])
def test_copying_takes_bounded_memory(operation, large):
    peaks, sample = [], [user([image(400_000)])] * 25 if large else rounds(600)
    for messages in (sample, sample * 3):
        app = holding(messages, counted=False)
        tracemalloc.start()
        try:
            operation(app, messages)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
