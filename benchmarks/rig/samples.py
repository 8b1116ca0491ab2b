"""Many traces of one thing, and their medians."""

from operator import attrgetter
from statistics import median, median_low

from benchmarks.rig.tap import Trace


class Samples(list[Trace]):
    def median(self, figure: str) -> float:
        """Of `cpu`, `added` or `waits`."""
        return median_low(map(attrgetter(figure), self))

    def units(self, *accounts: str) -> float:
        metered = (trace.units for trace in self if trace.is_metered)
        return median(sum(units[account] for account in accounts) for units in metered)

    @property
    def write_units(self) -> float:
        return self.units("table", "index", "usage")
