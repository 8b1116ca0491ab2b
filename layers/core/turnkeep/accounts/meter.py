"""Usage: recorded by each turn, totalled by the worker, and held to the limits."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from itertools import islice
from typing import Any

from turnkeep.accounts.admission import check_budgets, count, rate_partition
from turnkeep.accounts.cache import Clock
from turnkeep.accounts.inbox import Spend, inbox_put, pending
from turnkeep.accounts.limits import Limit, Limits
from turnkeep.accounts.records import delete_all
from turnkeep.accounts.report import UsageQuery, UsageReport, read_report, usage_rows
from turnkeep.accounts.totals import DAY, WHO, add_up, usage_partition, who_key
from turnkeep.stores.protocol import Delete, Store
from turnkeep.stores.scan import items_under

__all__ = ["Meter", "Spend"]

SESSIONS_PER_MINUTE = 60

_THREADS = 64
_ERASED_AT_ONCE = 500


class Meter:
    """Every tenant's usage. Budgets and rates are set through `limits`."""

    def __init__(self, store: Store, clock: Clock = time.time) -> None:
        self.limits = Limits(store, clock)
        self._store = store
        self._clock = clock
        self._beside = ThreadPoolExecutor(_THREADS, thread_name_prefix="turnkeep-meter")

    def needs_reads(self, tenant: str, by_token: bool) -> bool:
        """Whether `admit` may have to wait for the store."""
        return by_token or not self.limits.known_absent(tenant)

    def admit(self, tenant: str, user: str, *, by_token: bool) -> None:
        """Count a turn against its user's rate, or raise `BudgetExceeded` or `RateLimited`."""
        whole, mine = self.limits.in_force(tenant, user, by_token=by_token)
        budgets = _budgets(user, whole, mine)
        rate, now = mine.turns_per_minute, self._clock()
        if budgets and rate:
            checked = self._beside.submit(check_budgets, self._store, tenant, budgets, now)
            try:
                count(self._store, tenant, user, "turns", rate, now)
            finally:
                # A spent budget is the error to give, since waiting a minute will not cure it.
                checked.result()
        elif budgets:
            check_budgets(self._store, tenant, budgets, now)
        elif rate:
            count(self._store, tenant, user, "turns", rate, now)

    def admit_session(self, tenant: str, user: str) -> None:
        """Count a session that a user token creates or forks, or raise `RateLimited`."""
        count(self._store, tenant, user, "sessions", SESSIONS_PER_MINUTE, self._clock())

    def check_budgets(self, tenant: str, user: str) -> None:
        """Raise `BudgetExceeded`, for work that was admitted earlier and is only now paid for."""
        if budgets := _budgets(user, *self.limits.in_force(tenant, user, by_token=False)):
            check_budgets(self._store, tenant, budgets, self._clock())

    def record(self, spend: Spend) -> None:
        """Note a spend, in one small write. Repeated within a day, it still counts once."""
        self._store.transact([inbox_put(spend, self._clock())])

    def total(self, deadline: float = float("inf")) -> bool:
        """Add recorded spends to the totals, and say whether the deadline left some undone.

        `deadline` is a time on this meter's clock, which is in epoch seconds.
        """
        spends = pending(self._store)
        return not add_up(self._store, spends, self._clock(), lambda: self._clock() < deadline)

    def report(
        self,
        tenant: str,
        *,
        user: str | None = None,
        agent: str | None = None,
        since: date | str | None = None,
        until: date | str | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> UsageReport:
        """What has been totalled, from the day `since` through the day `until`."""
        asked = {"user": user, "agent": agent, "since": since, "until": until}
        query = UsageQuery.parse(asked | {"limit": limit, "cursor": cursor})
        return read_report(self._store, tenant, query)

    def export_user(self, tenant: str, user: str) -> dict[str, Any]:
        """All that is kept about a user, as JSON: `usage` by day and agent, and own `limits`."""
        self._settle(tenant, user)
        rows = usage_rows(items_under(self._store, usage_partition(tenant, user), DAY))
        return {
            "usage": [row.to_dict() for row in rows],
            "limits": self.limits.get_user(tenant, user).given(),
        }

    def erase_user(self, tenant: str, user: str) -> None:
        """Forget a user. The tenant's totals and budget keep the tokens. Harmless twice."""
        self._settle(tenant, user)
        # These go first, since the user's own rows are the only way to find them again.
        rows = usage_rows(items_under(self._store, usage_partition(tenant, user), DAY))
        self._store.batch([Delete(who_key(tenant, user, row.day, row.agent)) for row in rows])
        self._forget(tenant, user)
        self.limits.set_user(tenant, user, Limit())

    def erase_tenant(self, tenant: str) -> None:
        """Forget a tenant's usage and all its users'. Harmless twice."""
        self._settle(tenant)
        entries = items_under(self._store, usage_partition(tenant), WHO)
        while keys := [entry.key for entry in islice(entries, _ERASED_AT_ONCE)]:
            for user in sorted({key.sort.split("/")[2] for key in keys}):
                self._forget(tenant, user)
            self._store.batch([Delete(key) for key in keys])
        delete_all(self._store, usage_partition(tenant))

    def _settle(self, *owner: str) -> None:
        """Total an owner's spends now. A worker that has already read them then adds nothing."""
        add_up(self._store, pending(self._store, *owner), self._clock())

    def _forget(self, tenant: str, user: str) -> None:
        delete_all(self._store, usage_partition(tenant, user))
        delete_all(self._store, rate_partition(tenant, user))


def _budgets(user: str, whole: Limit, mine: Limit) -> dict[str | None, Limit]:
    return {who: limit for who, limit in ((user, mine), (None, whole)) if limit.has_budget}
