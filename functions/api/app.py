"""Every route, as a buffered API Gateway handler."""

from turnkeep.aws.api import handler

__all__ = ["handler"]
