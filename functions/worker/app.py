"""Whatever is due: background turns, summaries, sweeps and usage totals."""

from turnkeep.aws.worker import handler

__all__ = ["handler"]
