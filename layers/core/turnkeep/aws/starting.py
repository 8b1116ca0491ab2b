"""Starting quickly, in a process that is ours alone."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_importing = threading.Lock()


@contextmanager
def uncollected() -> Iterator[None]:
    """For imports: what they make is never garbage, so the collector need never look at it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def starting() -> Iterator[None]:
    """For an entry point's imports and wiring."""
    # pydantic would read every installed package's metadata to look for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    with uncollected():
        # Every request needs it, and it imports faster here than deep inside a request.
        import botocore.session  # noqa: F401

        from turnkeep.models.lean import defer_index

        # These would import a class for every kind of event that AWS has.
        defer_index("aws_lambda_powertools.utilities.data_classes")
        defer_index("aws_lambda_powertools.event_handler")
        yield


def load_model_client() -> None:
    """Import the openai SDK, which only a request that reaches a provider needs."""
    with _importing:
        if "openai" not in sys.modules:
            with uncollected():
                from turnkeep.models.lean import import_openai_lean

                import_openai_lean()


def is_for_snapshot() -> bool:
    """Whether SnapStart will keep this process, so that whatever is imported now is free."""
    return os.environ.get("AWS_LAMBDA_INITIALIZATION_TYPE") == "snap-start"


def load_turn() -> None:
    """Import what a turn needs. No client or id is made: a snapshot's copies would share it."""
    load_model_client()
    import turnkeep.http.native.turns
    import turnkeep.models.chat
    import turnkeep.models.remote
    import turnkeep.models.responses  # noqa: F401
