"""Running a step's tool calls: side by side, within their time, and each at most once."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from turnkeep.core.attempt import Attempt
from turnkeep.core.events import LONGEST_TEXT
from turnkeep.core.journal import OUTCOME_LOST
from turnkeep.core.plan import Plan
from turnkeep.core.state import Call
from turnkeep.core.threads import spawn
from turnkeep.rules import limits
from turnkeep.rules.jsontext import well_formed
from turnkeep.tools.arguments import read_arguments
from turnkeep.tools.protocol import ToolContext, ToolError, ToolSpec

_PARALLEL = 32


def answer_calls(attempt: Attempt) -> None:
    """Give a result to each open call that can have one now. The rest become `pending`."""
    journal, record = attempt.journal, attempt.record
    ready: dict[Call, dict[str, Any]] = {}
    for call in journal.open_calls:
        if call.id in record.pending:
            continue
        if call.id not in record.approvals:
            announce(attempt, call)
        try:
            if needs := _needs(attempt, call):
                record.pending[call.id] = needs
            else:
                ready[call] = arguments_for(attempt, call)
        except ToolError as error:
            journal.add_result(call, refuse(attempt, call, error))
    if ready:
        for results in run(attempt, ready):
            for call, result in results.items():
                journal.add_result(call, result)
            journal.save()


def arguments_for(attempt: Attempt, call: Call) -> dict[str, Any]:
    """A call's checked arguments, or a `ToolError` that says why it must not run."""
    spec = attempt.plan.runnables[call.name].spec
    if call.id in attempt.record.started and not spec.idempotent:
        raise ToolError(OUTCOME_LOST)
    return read_arguments(spec, call.arguments)


def run(attempt: Attempt, calls: Mapping[Call, dict[str, Any]]) -> Iterator[dict[Call, str]]:
    """Store that the calls have started, run them, and yield their results as they come."""
    queue = list(calls)
    # Earlier steps' calls have their results, and the record must not grow with each step.
    attempt.record.started = [call.id for call in queue if call.id in attempt.record.started]
    for first in range(0, len(queue), _PARALLEL):
        yield from _run_together(attempt, queue[first : first + _PARALLEL], calls)


def announce(attempt: Attempt, call: Call) -> None:
    if attempt.events:
        shown = call.to_dict()
        if len(call.arguments) > LONGEST_TEXT:
            shown |= {"arguments": call.arguments[:LONGEST_TEXT], "truncated": True}
        attempt.emit("tool.called", step=attempt.record.step, **shown)


def refuse(attempt: Attempt, call: Call, error: ToolError) -> str:
    """The result of a call that is not run."""
    _report(attempt, call, result := _failure(error))
    return result


def _report(attempt: Attempt, call: Call, result: str) -> None:
    attempt.emit(
        "tool.finished",
        step=attempt.record.step,
        id=call.id,
        tool_call_id=call.tool_call_id,
        name=call.name,
        content=result[:LONGEST_TEXT],
        truncated=len(result) > LONGEST_TEXT,
    )


def _needs(attempt: Attempt, call: Call) -> str | None:
    """Whose answer the call must wait for, if anyone's. Nobody is asked about a broken call."""
    plan = attempt.plan
    if (use := plan.uses.get(call.name)) is None:
        known = f"The tools are: {', '.join(plan.uses)}." if plan.uses else "There are no tools."
        raise ToolError(f"There is no tool `{call.name[:100]}`. {known}")
    spec = _spec(plan, call.name)
    if use.approval and call.id not in attempt.record.approvals:
        needs: str = use.approval
    elif spec.client or (attempt.request.calls == "ask" and not use.approval):
        needs = "client"
    else:
        return None
    if needs != "client" or attempt.request.calls != "leave":
        read_arguments(spec, call.arguments)
    return needs


def _spec(plan: Plan, name: str) -> ToolSpec:
    use = plan.uses[name]
    if use.client:
        return ToolSpec(name, use.description or "", use.parameters or {}, client=True)
    return plan.runnables[name].spec


def _run_together(
    attempt: Attempt, calls: Sequence[Call], arguments: Mapping[Call, dict[str, Any]]
) -> Iterator[dict[Call, str]]:
    tools, record = attempt.plan.runnables, attempt.record
    allowed = attempt.allow(max(tools[call.name].spec.timeout for call in calls))
    record.started += [call.id for call in calls if call.id not in record.started]
    attempt.journal.save()
    address = attempt.journal.lease.head.address
    began = time.monotonic()
    seconds = {call: min(tools[call.name].spec.timeout, allowed) for call in calls}
    running: dict[Call, Future[str]] = {}
    for call in calls:
        context = ToolContext(address.tenant, address.user, address.id, f"{record.id}/{call.id}")
        running[call] = spawn(tools[call.name].run, arguments[call], context)
    while running:
        first_limit = min(seconds[call] for call in running)
        attempt.wait(running.values(), began + first_limit - time.monotonic())
        elapsed = time.monotonic() - began
        over = [call for call, work in running.items() if work.done() or elapsed >= seconds[call]]
        if results := {call: _result(running.pop(call), seconds[call]) for call in over}:
            yield results
        for call, result in results.items():
            _report(attempt, call, result)
        if running:
            attempt.check_stopped()


def _result(work: Future[str], seconds: float) -> str:
    if not work.done():
        return (
            f"Error: the tool did not finish within {seconds:g} s. "
            "It may or may not have taken effect."
        )
    try:
        data = well_formed(work.result()).encode()
    except ToolError as error:
        return _failure(error)
    if len(data) <= limits.TOOL_RESULT_BYTES:
        return data.decode()
    kept = data[: limits.TOOL_RESULT_BYTES - 100].decode(errors="ignore")
    return f"{kept}\n[Cut: the result was {len(data):,} bytes, and the limit is 4 MB.]"


def _failure(error: ToolError) -> str:
    text = well_formed(str(error))[:LONGEST_TEXT]
    return text if text == OUTCOME_LOST else f"Error: {text}"
