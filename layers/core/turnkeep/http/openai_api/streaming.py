"""A response as a stream, live or taken up again."""

from collections.abc import Callable, Iterable, Iterator

from turnkeep.core.storage.head import SECOND, read_head
from turnkeep.core.turns.events import KEEP_ALIVE_SECONDS, KEEP_SECONDS, Event, stored_events
from turnkeep.core.turns.follow import Followed, get_turn
from turnkeep.core.turns.sending import Started
from turnkeep.errors import TurnkeepError
from turnkeep.http.failures import explain
from turnkeep.http.openai_api.events import Narrator, Told
from turnkeep.http.openai_api.repeats import Label
from turnkeep.http.openai_api.resource import opening, to_response
from turnkeep.http.request import Request
from turnkeep.http.response import KEEP_ALIVE, Response, event_stream, frame

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


def stream_of(
    request: Request,
    turn: Started,
    label: Label,
    after: int | None = None,
    before_end: Callable[[], None] = lambda: None,
) -> Response:
    """The events numbered above `after`. All are told from the first, so that numbers agree."""
    backend, state, is_followed = request.backend, turn.state, isinstance(turn, Followed)
    opened = opening(request, state, label)
    narrator = Narrator(state.address, opened, with_reasoning=not request.caller.by_token)
    has_ended = is_followed and state.record.is_settled
    has_expired = has_ended and backend.now() - state.record.created > KEEP_SECONDS * SECOND
    # With no events to go by, the output is told in its own order.
    is_untold = has_expired or (
        has_ended and not any(stored_events(backend, read_head(backend, state.address), turn.id, 0))
    )
    events = [Event(0, "turn.finished", {})] if is_untold else turn.events()

    def finished() -> Told:
        before_end()
        last = get_turn(backend, state.address, turn.id) if is_followed else turn.state
        return to_response(request, last, label)

    told = _told(request, narrator, events, finished)
    frames = _frames(told, -1 if after is None else after, has_expired=has_expired)
    return event_stream(frames, drain=not is_followed)


def _frames(events: Iterator[Told | None], after: int, *, has_expired: bool) -> Iterator[str]:
    number = -1
    if after >= 0:
        yield KEEP_ALIVE  # The headers go out with the first frame.
    for told in events:
        if told is None:
            yield KEEP_ALIVE
            continue
        number += 1
        if has_expired and after >= 0 and told["type"] not in _ENDINGS:
            # Told anew, the text comes in other pieces, which would not fit those already heard.
            continue
        if told["type"] in ("error", "response.failed") or has_expired:
            # A process that died may have sent more than it stored.
            number = max(number, after + 1)
        if number > after:
            # No `id:` line: after one, OpenAI's client cannot read a keep-alive.
            yield frame(told["type"], told | {"sequence_number": number})


def _told(
    request: Request,
    narrator: Narrator,
    events: Iterable[Event | None],
    finished: Callable[[], Told],
) -> Iterator[Told | None]:
    yield from narrator.begin()
    clock = request.backend.clock
    spoke = clock()
    try:
        for event in events:
            if event is None or event.name != "turn.finished":
                told: list[Told | None] = [*narrator.take(event)] if event else [None]
                # Events that are not shown, such as a tool's, are silence too.
                if told or clock() - spoke > KEEP_ALIVE_SECONDS:
                    yield from told or [None]
                    spoke = clock()
            else:
                yield from narrator.end(finished())
    except TurnkeepError as failure:
        error = explain(request, failure).to_dict()
        # OpenAI's types have the fields at the top, and its clients raise on `error`.
        yield error | {"type": "error", "error": error}
