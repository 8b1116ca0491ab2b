"""Promise 2: a retry is the same turn."""

from collections import Counter, defaultdict

from tests.simulation.history import mark_of
from tests.simulation.promises.storing import added, changes, is_recorded


def stored_once(history):
    """With a key, a text is stored once in a session's life. With none, once for each try."""
    tries, has_key = Counter(), set()
    for request in history.requests:
        if request.kind in ("send", "append"):
            for text in _texts(request):
                tries[mark_of(text)] += 1
                has_key |= {mark_of(text)} if request.details["key"] else set()
    stored = Counter(
        (new.birth, message.mark)
        for _, old, new in changes(history)
        for message in added(old, new)
        if message.role != "tool"
    )
    for (_, mark), times in stored.items():
        if times > (1 if mark in has_key else max(tries[mark], 1)):
            yield f"{mark} was stored {times} times"


def same_answer(history):
    answers = defaultdict(list)
    for request in history.answered("send", "append"):
        births = {version.birth for version in history.during(request)} - {None}
        if request.details["key"] and len(births) == 1 and is_recorded(request):
            answers[births.pop(), request.details["key"]].append(request)
    for first, *others in (sorted(same, key=lambda r: r.ended) for same in answers.values()):
        for other in others:
            if first.kind == "send" and first.answer["id"] != other.answer["id"]:
                yield f"{other} got {other.answer['id']}, and before that {first.answer['id']}"
            elif _is_final(history, first, other) and _outcome(first) != _outcome(other):
                yield f"{other} got {_outcome(other)}, and before that {_outcome(first)}"


def _texts(request):
    if request.kind == "send":
        return [request.details["text"]]
    return [message["content"] for message in request.details["messages"]]


def _is_final(history, first, other):
    is_closed = first.kind == "append" or first.answer["status"] in ("completed", "cancelled")
    return is_closed and first.ended < other.began and not _is_edited(history, first, other)


def _outcome(request):
    if request.kind == "append":
        return request.answer
    return request.answer["status"], request.answer["reply"], request.answer["messages"]


def _is_edited(history, first, other):
    return any(
        first.began <= version.at <= other.ended and version.by.kind in ("edit", "remove", "rewind")
        for version in history.versions[first.address][1:]
    )
