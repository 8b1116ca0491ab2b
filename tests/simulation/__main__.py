"""Run the simulation: python -m tests.simulation --turns 100000"""

import argparse
import gc
import itertools
import signal
import sys
import time
from collections import Counter

import tests.conftest  # noqa: F401 - fake credentials, before anything can make a client

# isort: split
from tests.simulation.promises import violations
from tests.simulation.world import simulate

_STORES = ("sqlite", "dynamo")

# moto is some thirty times slower than SQLite, so it gets one seed in this many.
_DYNAMO_EVERY = 100


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--turns", type=int, default=1000, help="stop after this many")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--store", choices=_STORES, help="use only this one")
    options = parser.parse_args()
    counts, failed = {store: Counter() for store in _STORES}, 0
    # A run keeps nearly all that it makes, so frequent collections find nothing.
    gc.set_threshold(100_000)
    interrupts = []
    # Ctrl-C ends the run after this seed, with its figures.
    signal.signal(signal.SIGINT, lambda *_: interrupts.append(True))
    for seed in itertools.count(options.seed):
        store = options.store or _STORES[seed % _DYNAMO_EVERY == 1]
        began = time.process_time()
        world = simulate(seed, store)
        if found := violations(world.history):
            failed += 1
            print(f"--seed {seed} --store {store} --turns 1", *found[:5], sep="\n  ", flush=True)
        counts[store].update(_tally(world) | {"CPU seconds": time.process_time() - began})
        turns = sum(count["turns"] for count in counts.values())
        if seed % 50 == 49:
            print(f"{turns:,} turns", file=sys.stderr)
        if turns >= options.turns or interrupts:
            break
    print(f"| | {' | '.join(_STORES)} |\n|---|---:|---:|")
    for name in sorted(set().union(*counts.values()), key=lambda name: (":" in name, name)):
        print(f"| {name} | {' | '.join(f'{counts[store][name]:,.0f}' for store in _STORES)} |")
    print(f"\n{failed} seeds broke a promise.")
    return bool(failed)


def _tally(world):
    history = world.history
    sends = [request for request in history.requests if request.kind == "send"]
    return {
        "seeds": 1,
        "turns": len({request.details["text"] for request in sends}),
        "turns completed": len(
            {
                m.turn
                for vs in history.versions.values()
                for v in vs
                for m in v.messages[-1:]
                if m.turn and m.role == "assistant" and not m.calls
            }
        ),
        "requests": len(history.requests),
        "model calls": len(history.model_calls),
        "tool runs": len(history.tool_runs),
        **{f"{place}: {kind}": count for (place, kind), count in world.faults.counts.items()},
    }


if __name__ == "__main__":
    sys.exit(main())
