"""Removing a tenant's records."""

from turnkeep.accounts.issuers import Issuers
from turnkeep.accounts.keys import Keys
from turnkeep.accounts.records import delete_all, tenant_partition
from turnkeep.stores.protocol import Store


def erase_tenant_records(store: Store, tenant: str) -> None:
    """Remove a tenant's keys, issuers, token secret, agents, grants and limits. Harmless twice.

    Its keys and tokens stop working within seconds, so do this before erasing its sessions.
    """
    keys, issuers = Keys(store), Issuers(store)
    for key in keys.list(tenant):
        keys.revoke(tenant, key.id)
    for issuer in issuers.list(tenant):
        issuers.remove(tenant, issuer.id)
    delete_all(store, tenant_partition(tenant))
