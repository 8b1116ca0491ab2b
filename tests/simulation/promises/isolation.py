"""Promise 7: nothing crosses between users or tenants, and what is deleted does not come back."""

from collections import defaultdict

from tests.simulation.faults import LAG_SECONDS, SKEW_SECONDS
from tests.simulation.history import marks_in, owner_of
from tests.simulation.promises.storing import added, changes, erases
from tests.simulation.scheduler import EPOCH
from tests.simulation.world import USERS


def nothing_crosses(history):
    def owners(thing):
        return {history.owners[mark] for mark in marks_in(str(thing))}

    for request in history.requests:
        if request.address and owners(request.answer) - {owner_of(request.address)}:
            yield f"{request} was answered with another's text"
    for call in history.model_calls:
        asker = {owner_of(call.by.address)} if call.by.address else set()
        if len(owners(call.messages) | asker) > 1:
            yield f"{call.by} showed the model another's text"
    for run in history.tool_runs:
        if history.owners[run.mark] != (run.context.tenant, run.context.user):
            yield f"{run.mark} ran for another user"
    for address, old, new in changes(history):
        if owners(added(old, new)) - {owner_of(address)}:
            yield f"{new.by} stored another's text in {address.partition}"


def deletions_hold(history):
    removed = defaultdict(set)
    for address, old, new in changes(history):
        if back := removed[address] & {message.id for message in added(old, new)}:
            yield f"{new.by} brought back {sorted(back)}"
        if new.messages[: len(old.messages)] != old.messages:
            removed[address] |= {m.id for m in old.messages} - {m.id for m in new.messages}
    for request in history.answered("clear", "delete"):
        versions = history.during(request)
        births = {version.birth for version in versions}
        is_cleared = request.kind == "clear" and any(v.by is request for v in versions)
        if not (is_cleared or len(births) > 1):
            yield f"{request} was acknowledged, and did nothing"
    for request in history.answered("erase"):
        for address in [address for address in history.versions if erases(request, address)]:
            yield from _outlived(history, request, address)


def _outlived(history, request, address):
    """A session goes at once if the index lists it, and else when the worker looks again."""
    versions = history.versions[address]
    birth = history.during(request, address)[0].birth
    if birth is None:
        return
    life = [place for place, version in enumerate(versions) if version.birth == birth]
    age, after = request.began - versions[life[0]].at, versions[life[-1] + 1 :]
    is_late = not after or after[0].at > request.ended
    if (is_late and age > LAG_SECONDS) or (age > 2 * SKEW_SECONDS and not after):
        yield f"{address.partition} outlived {request}"


def nothing_is_left(history):
    """Once the worker has done its work, removed text is in no item and no blob."""
    stored, kept = set(), set()
    for versions in history.versions.values():
        for version in versions:
            marks = (mark for m in version.messages for mark in (m.mark, *m.calls))
            stored.update(marks := set(marks))
            if version.at <= history.at_rest.at:
                last = marks
        kept |= last
    for place, text in _contents(history.at_rest, strays=False):
        if left := (stored - kept).intersection(marks_in(text)):
            yield f"{sorted(left)} was removed, and is still in {place}"
    for place, text in _contents(history.after_erasure, strays=True):
        if marks_in(text) or any(user in text + place for user in USERS):
            yield f"{place} outlived its user's erasure: {text[:200]}"


def _contents(snapshot, *, strays):
    for key, fields in snapshot.items:
        if fields.get("ttl", float("inf")) > EPOCH + snapshot.at:
            yield "/".join(key), str(fields)
    for name, data in snapshot.blobs.items():
        if strays or name not in snapshot.strays:
            yield name, data.decode()
