"""Sessions: create, read, change, clear, fork and delete."""

import itertools
import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from turnkeep.core import ids, jobs, transcript
from turnkeep.core.about import about_key
from turnkeep.core.backend import Backend
from turnkeep.core.entries import Entry, check_messages, restore
from turnkeep.core.head import EMPTY_HISTORY, NO_LEASE, Head, read_head, stored_head
from turnkeep.core.plan import agent_settings, check_settings, own_settings, settings_key
from turnkeep.core.publishing import stage
from turnkeep.core.summaries import read_summary
from turnkeep.core.sweep import retire
from turnkeep.errors import Conflict, InvalidRequest
from turnkeep.rules import limits
from turnkeep.rules.jsontext import check_size, to_json
from turnkeep.rules.messages import SYSTEM_ROLES, Message, text_of
from turnkeep.rules.names import DEFAULT, Address, check_name
from turnkeep.rules.settings import Settings
from turnkeep.rules.usage import Usage
from turnkeep.stores.protocol import Change, Check, ConditionFailed, Put, Update, Value

_TRIES = 8


@dataclass(frozen=True, slots=True)
class Session:
    """A session without its messages. `own` has only the settings that it sets for itself."""

    head: Head
    title: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    own: dict[str, Any] = field(default_factory=dict)

    def to_dict(self, backend: Backend) -> dict[str, Any]:
        """The Session of the HTTP API, with the settings that its next turn would run with."""
        head, address = self.head, self.head.address
        agent = backend.agent(address.tenant, head.agent) or Settings()
        is_active = head.waiting or head.background or head.is_held(backend.now())
        return {
            "id": address.id,
            "user": address.user,
            "agent": head.agent,
            "active_turn_id": head.active_turn_id if is_active else None,
            "title": self.title,
            "metadata": self.metadata,
            "rounds": head.rounds,
            "message_count": head.count,
            "created_at": ids.to_timestamp(head.created),
            "updated_at": ids.to_timestamp(head.updated),
            "expires_at": ids.to_timestamp(head.expires) if head.expires else None,
            **{name: spec.default for name, spec in Settings.model_fields.items()},
            **agent.given(),
            **self.own,
            "own_settings": sorted(self.own),
            "last_response": last_response(head),
        }


def last_response(head: Head) -> dict[str, Any] | None:
    if not head.last_response:
        return None
    response_id, model, finish_reason, usage = json.loads(head.last_response)
    facts = {"id": response_id, "model": model, "finish_reason": finish_reason}
    return facts | {"usage": Usage(*usage).to_dict()}


def new_id() -> str:
    return str(uuid.uuid4())


def get(backend: Backend, address: Address) -> Session:
    return describe(backend, [read_head(backend, address)])[0]


def describe(backend: Backend, heads: Sequence[Head]) -> list[Session]:
    """The sessions with these heads, in one read."""
    keys = [about_key(head) for head in heads] + [settings_key(h) for h in heads if h.configured]
    items = dict(zip(keys, backend.store.get(keys), strict=True))
    sessions = []
    for head in heads:
        about: dict[str, Any] = item.fields if (item := items[about_key(head)]) else {}
        metadata = json.loads(about.get("metadata", "{}"))
        own = own_settings(items.get(settings_key(head)))
        sessions.append(Session(head, about.get("title"), metadata, own))
    return sessions


def create(
    backend: Backend,
    address: Address,
    *,
    agent: str = DEFAULT,
    title: str | None = None,
    metadata: dict[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    messages: Sequence[Message] = (),
    created: int | None = None,
) -> Session:
    """Store a new session, whole or not at all. Leading system messages become its `system`."""
    check_messages(messages)
    own = dict(settings or {})
    if prompts := list(itertools.takewhile(_is_prompt, messages)):
        if own.get("system"):
            raise InvalidRequest(
                "Give the system prompt either as `system` or as the first message.", param="system"
            )
        own["system"] = "\n\n".join(map(text_of, prompts))
    now = backend.now()
    head = Head.new(address, check_name(agent, "agent"), now).but({"created": created or now})
    session = _checked(backend, Session(head, title, metadata or {}, own))
    entries = restore(messages[len(prompts) :], 0, 0, ids.new_token()[:8], now)
    return _publish(backend, session, entries, [])


def update(backend: Backend, address: Address, changes: Mapping[str, Any]) -> Session:
    """Change `title`, `metadata`, `agent` or settings. It may be done while a turn runs."""
    settings = {
        name: v for name, v in changes.items() if name not in ("title", "metadata", "agent")
    }
    for _ in range(_TRIES):
        old, now = get(backend, address), backend.now()
        values: dict[str, Value] = {"revision": old.head.revision + 1, "updated": now}
        values["agent"] = check_name(changes.get("agent", old.head.agent), "agent")
        title, metadata = changes.get("title", old.title), changes.get("metadata", old.metadata)
        new = Session(old.head.but(values), title, metadata or {}, old.own | settings)
        about: dict[str, Value | None] = {"metadata": to_json(new.metadata)}
        if "title" in changes:
            about["title"], values["titled"] = title, int(title is not None)
        writes: list[Change] = [Update(about_key(old.head), about)]
        if settings or "agent" in changes:
            new = _checked(backend, new)
            values |= {"configured": new.head.configured, "lifetime": new.head.lifetime}
            writes.append(Put(settings_key(old.head), {"body": to_json(new.own)}))
            writes += jobs.mark_expiry(old.head, new.head.lifetime, now)
        else:
            _check_about(new)
        head = Update(old.head.item_key, old.head.changes(values), old.head.same("revision"))
        try:
            backend.store.transact([head, *writes])
        except ConditionFailed:
            continue
        return new
    raise Conflict("Others keep changing this session. Try again.", retryable=True)


def clear(backend: Backend, address: Address) -> Session:
    """Empty the history at once, fencing out a running turn and dropping queued ones."""
    while True:
        head = read_head(backend, address)
        values = EMPTY_HISTORY | NO_LEASE | {"clears": head.clears + 1, "updated": backend.now()}
        cleared = Update(head.item_key, head.changes(values), head.same("clears"))
        job = jobs.mark_sweep(head, head.generation)
        try:
            backend.store.transact([cleared, job])
        except ConditionFailed:
            continue
        backend.wake(job.key)
        return describe(backend, [head.but(values)])[0]


def delete(backend: Backend, address: Address) -> None:
    """Delete a session at once, fencing out a running turn."""
    retire(backend, read_head(backend, address))


def fork(
    backend: Backend, address: Address, to: Address, through_round: int | None = None
) -> Session:
    """Copy a session, as far as a round. The copy shares nothing, so it outlives its parent."""
    parent = get(backend, address)
    head = parent.head
    end = transcript.end_of_round(backend, head, check_round(head, through_round))
    new = Head.new(to, head.agent, backend.now())
    new = new.but({"configured": head.configured, "lifetime": head.lifetime})
    changes: list[Change] = [Check(head.item_key, head.same("clears", "edits"))]
    if head.summary and (summary := read_summary(backend, head)) and summary.through <= end:
        new = new.but({"summary": summary.through})
        changes.append(summary.to_put(new))
    entries = transcript.read_loaded(backend, head, 1, end)
    return _publish(
        backend, Session(new, parent.title, parent.metadata, parent.own), entries, changes
    )


def check_round(head: Head, through_round: int | None) -> int:
    if through_round is not None and not 0 <= through_round <= head.rounds:
        raise InvalidRequest(
            f"`through_round` must be from 0 to {head.rounds}, the session's last round.",
            param="through_round",
        )
    return head.rounds if through_round is None else through_round


def _is_prompt(message: Message) -> bool:
    """A system message that we exported was stored as a message, and stays one."""
    return message["role"] in SYSTEM_ROLES and not ids.split_id("msg", message.get("id"))


def _check_about(session: Session) -> None:
    if not isinstance(session.metadata, dict):
        raise InvalidRequest("`metadata` must be an object.", param="metadata")
    check_size(session.metadata, limits.METADATA_BYTES, "metadata")
    if not isinstance(session.title, str | None) or len(session.title or "") > limits.TITLE_LENGTH:
        raise InvalidRequest(
            f"`title` must be text of at most {limits.TITLE_LENGTH} characters.", param="title"
        )


def _checked(backend: Backend, session: Session) -> Session:
    """The session, if it is valid, with what its settings mean for its head."""
    _check_about(session)
    tenant = session.head.address.tenant
    check_settings(backend, tenant, own := Settings.parse(session.own))
    settings = agent_settings(backend, tenant, session.head.agent).overridden(session.own)
    values = {"configured": int(bool(session.own)), "lifetime": settings.ttl_seconds or 0}
    return Session(session.head.but(values), session.title, session.metadata, own.given())


def _publish(
    backend: Backend, session: Session, entries: Iterable[Entry], changes: list[Change]
) -> Session:
    address = session.head.address
    in_use = Conflict(f"The session id `{address.id}` is in use.", param="id")
    if existing := stored_head(backend, address):
        if not existing.is_expired(backend.now()):
            raise in_use
        retire(backend, existing, "updated")
    staged = stage(backend, session.head, entries, f"{session.head.birth}/")
    title = (staged.title or None) if session.title is None else session.title
    now = backend.now()
    head = session.head.but(staged.counts | {"titled": int(title is not None), "updated": now})
    about: dict[str, Value] = {"metadata": to_json(session.metadata)}
    writes = [
        Put(head.item_key, head.to_fields(), {"birth": None}),
        Put(about_key(head), about if title is None else about | {"title": title}),
        *([Put(settings_key(head), {"body": to_json(session.own)})] if session.own else []),
        *jobs.mark_expiry(head.but({"lifetime": 0}), head.lifetime, now),
    ]
    try:
        backend.store.transact([*writes, *staged.changes, *changes])
    except ConditionFailed as failure:
        if failure.key != head.item_key:
            raise Conflict("The session changed while it was copied.", retryable=True) from None
        if not failure.current or failure.current.fields["birth"] != head.birth:
            job = jobs.mark_sweep(head, f"{head.birth}/")
            backend.store.transact([job])
            backend.wake(job.key)
            raise in_use from None
    return Session(head, title, session.metadata, session.own)
