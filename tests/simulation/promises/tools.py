"""Promise 3: a tool call runs at most once, and the model is told the truth about it."""

from collections import defaultdict

from tests.simulation.lambdas import FUNCTIONS
from tests.simulation.promises.storing import added, changes


def run_once(history):
    stored_at, approved_at, runs = {}, {}, defaultdict(list)
    for _, old, new in changes(history):
        for message in added(old, new):
            for call in message.calls:
                stored_at.setdefault(call, new.at)
    for request in history.requests:
        for call, answer in request.details.get("answers", {}).items():
            if answer.get("approve"):
                approved_at.setdefault(call, request.began)
    for run in history.tool_runs:
        runs[run.tool, run.mark].append(run.context.call_key)
        if stored_at.get(run.mark, float("inf")) > run.at:
            yield f"{run.mark} ran before it was stored"
        if run.tool == "refund" and approved_at.get(run.mark, float("inf")) > run.at:
            yield f"{run.mark} ran with no approval"
    for (tool, call), keys in runs.items():
        if len(set(keys) if FUNCTIONS[tool] else keys) > 1:
            yield f"{tool} ran for {call} with the keys {keys}"


def results_are_true(history):
    ran = {run.mark: run.tool for run in history.tool_runs}
    unanswered = defaultdict(set)
    for address, old, new in changes(history):
        calls = unanswered[address]
        for message in added(old, new):
            if message.role != "tool":
                calls.update(message.calls)
                continue
            (call,) = message.calls
            if call not in calls:
                yield f"{call} got a second result, `{message.text}`"
            calls.discard(call)
            if not _is_true(message.text, call, ran.get(call)):
                yield f"{call} {'ran' if call in ran else 'did not run'}, yet `{message.text}`"
        if not new.has_open_turn:
            if left := calls & {call for message in new.messages for call in message.calls}:
                yield f"{new.by} closed a turn with no result for {sorted(left)}"
            calls.clear()


def _is_true(result, call, tool):
    if "may or may not" in result:
        return True
    if result == f"{call} done":
        return tool is not None
    return tool is None and (result == f"{call} found" or "not run" in result)
