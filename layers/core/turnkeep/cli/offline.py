"""The core for commands that call no model, and so need none of the providers' keys."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NoReturn

from turnkeep.accounts.providers import Provider
from turnkeep.core.backend import Backend
from turnkeep.errors import ModelError
from turnkeep.stores import Store
from turnkeep.tools import Runnable
from turnkeep.wiring import wire


class _NoModel:
    def complete(self, *_: object, **__: object) -> NoReturn:
        raise ModelError("This command calls no model.", retryable=False)


def offline_backend(store: Store, tools: Mapping[str, Sequence[Runnable]] | None = None) -> Backend:
    """A backend that checks the name of a provider without connecting to it."""
    unconnected = Provider(_NoModel(), None)
    deployment = wire(store, lambda: unconnected, local_tools=tools)
    named = functools.cache(deployment.providers.list)
    return dataclasses.replace(
        deployment.backend,
        provider=lambda name: unconnected if name in named() else deployment.providers.get(name),
    )
