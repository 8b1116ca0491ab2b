"""The one place where the parts of a deployment are put together."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnkeep.accounts.agents import Agents
from turnkeep.accounts.authenticator import Authenticator
from turnkeep.accounts.meter import Meter
from turnkeep.accounts.providers import Provider, Providers
from turnkeep.accounts.toolbox import Toolbox
from turnkeep.core.backend import Backend
from turnkeep.stores.protocol import Store
from turnkeep.tools import builtin_tools
from turnkeep.tools.protocol import Runnable


@dataclass(frozen=True, slots=True)
class Deployment:
    """What the doors work with."""

    backend: Backend
    authenticator: Authenticator
    agents: Agents
    toolbox: Toolbox
    providers: Providers
    meter: Meter


def wire(
    store: Store,
    default_provider: Callable[[], Provider],
    *,
    tool_functions: Mapping[str, str] | None = None,
    local_tools: Mapping[str, Sequence[Runnable]] | None = None,
    clock: Callable[[], float] = time.time,
    **backend_options: Any,
) -> Deployment:
    """A deployment on `store`. `backend_options` are further fields of `Backend`."""
    agents, meter = Agents(store, clock), Meter(store, clock)
    providers = Providers(store, default_provider, clock)
    toolbox = Toolbox(store, builtin_tools(tool_functions), local_tools, clock=clock)
    backend = Backend(
        store,
        agents.get,
        providers.get,
        toolbox.resolve,
        meter=meter,
        is_agent_cached=agents.cached,
        clock=clock,
        **backend_options,
    )
    return Deployment(backend, Authenticator(store, clock), agents, toolbox, providers, meter)
