"""A response as a stream, live or taken up again."""

from collections.abc import Iterable, Iterator

from turnkeep.core.events import KEEP_ALIVE_SECONDS, KEEP_SECONDS, Event
from turnkeep.core.follow import Followed, get_turn
from turnkeep.core.head import SECOND
from turnkeep.core.sending import Started
from turnkeep.errors import TurnkeepError
from turnkeep.http.failures import explain
from turnkeep.http.openai_api.events import Narrator, Told
from turnkeep.http.openai_api.resource import opening, to_response
from turnkeep.http.request import Request
from turnkeep.http.response import KEEP_ALIVE, Response, event_stream, frame

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


def stream_of(request: Request, turn: Started, after: int | None = None) -> Response:
    """The events numbered above `after`. All are told from the first, so that numbers agree."""
    record, is_followed = turn.state.record, isinstance(turn, Followed)
    narrator = Narrator(opening(request, turn.state), with_reasoning=not request.caller.by_token)
    age = request.backend.now() - record.created
    has_expired = is_followed and record.is_settled and age > KEEP_SECONDS * SECOND
    events = [Event(0, "turn.finished", {})] if has_expired else turn.events()
    told = _told(request, turn, narrator, events)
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
    request: Request, turn: Started, narrator: Narrator, events: Iterable[Event | None]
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
                state = turn.state
                if isinstance(turn, Followed):
                    state = get_turn(request.backend, state.address, turn.id)
                yield from narrator.end(to_response(request, state))
    except TurnkeepError as failure:
        error = explain(request, failure).to_dict()
        # OpenAI's types have the fields at the top, and its clients raise on `error`.
        yield error | {"type": "error", "error": error}
