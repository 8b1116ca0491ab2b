"""Promise 4: a session is always usable."""

import traceback

from turnkeep.errors import InvalidRequest, TurnkeepError


def requests_are_valid(history):
    for call in history.model_calls:
        if call.refusal:
            yield f"a provider would refuse what {call.by} sent: {call.refusal}"


def only_stated_errors(history):
    for request in history.requests:
        error = request.error
        is_blamed = isinstance(error, InvalidRequest) and not _names_what_is_gone(history, request)
        if error and (is_blamed or not isinstance(error, TurnkeepError)):
            yield f"{request} raised {''.join(traceback.format_exception(error)[-4:])}"
        is_last = request.kind == "send" and request.details.get("is_last")
        if is_last and not (request.answer and request.answer["status"] == "completed"):
            yield f"once all was calm, {request} gave {error or request.answer!r}"


def _names_what_is_gone(history, request):
    """Another client may just have removed the round to rewind to, or the call to answer."""
    if request.kind != "resume":
        return request.kind == "rewind"
    calls = {
        call
        for message in history.during(request)[-1].messages
        for call in message.calls
        if message.role == "assistant"
    }
    return not request.details["answers"].keys() <= calls
