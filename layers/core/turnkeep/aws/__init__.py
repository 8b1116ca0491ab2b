"""The Lambda entry points: `api`, `stream` and `worker`."""
