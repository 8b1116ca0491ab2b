"""The checker. Each promise is a few rules, and each rule yields what breaks it in a history."""

from tests.simulation.promises import cost, isolation, retries, storing, tools, usability

_RULES = {
    "1 acknowledged is stored": (
        storing.answers_were_stored,
        storing.changes_are_those_asked_for,
        storing.replies_saw_what_came_before,
        storing.queued_turns_keep_their_order,
        storing.accepted_turns_end,
        storing.reads_are_true,
    ),
    "2 a retry is the same turn": (retries.stored_once, retries.same_answer),
    "3 a tool runs at most once": (tools.run_once, tools.results_are_true),
    "4 a session is usable": (usability.requests_are_valid, usability.only_stated_errors),
    "5 cost follows the window": (cost.reads_are_bounded,),
    "6 the transcript is untouched": (storing.turns_only_append,),
    "7 nothing crosses or comes back": (
        isolation.nothing_crosses,
        isolation.deletions_hold,
        isolation.nothing_is_left,
    ),
}


def violations(history):
    """Each breach, as text that starts with its promise's number."""
    return [
        f"{promise}: {breach}"
        for promise, rules in _RULES.items()
        for rule in rules
        for breach in rule(history)
    ]
