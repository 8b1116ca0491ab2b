"""Public data sets, read from beside the checkout. A test that needs one skips without it.

`airline-conversations.jsonl`: 100 of the GPT-4o airline trajectories in Sierra's τ-bench (MIT).
`chinook.sqlite`: Luis Rocha's Chinook database (MIT).
"""

from pathlib import Path

import pytest

_FOLDER = Path(__file__).resolve().parents[3] / "shared/data"


def data_file(name):
    if not (_FOLDER / name).exists():
        pytest.skip(f"../shared/data/{name} is absent")
    return _FOLDER / name
