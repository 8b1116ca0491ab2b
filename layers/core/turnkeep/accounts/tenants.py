"""Removing a tenant's records."""

from turnkeep.accounts.issuers import Issuers
from turnkeep.accounts.keys import Keys
from turnkeep.accounts.records import delete_all, tenant_partition
from turnkeep.stores.protocol import Store


def lock_out(store: Store, tenant: str) -> bool:
    """Stop a tenant's keys and tokens within seconds, and say whether it had any."""
    keys, issuers = Keys(store), Issuers(store)
    removed = [keys.revoke(tenant, key.id) for key in keys.list(tenant)]
    removed += [issuers.remove(tenant, issuer.id) for issuer in issuers.list(tenant)]
    return any(removed)


def erase_tenant_records(store: Store, tenant: str) -> None:
    """Remove a tenant's keys, issuers, token secret, agents, grants and limits. Harmless twice."""
    lock_out(store, tenant)
    delete_all(store, tenant_partition(tenant))
