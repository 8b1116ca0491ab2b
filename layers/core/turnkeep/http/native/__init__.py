"""The routes of turnkeep's own API. Each module is imported when a path first needs it."""
