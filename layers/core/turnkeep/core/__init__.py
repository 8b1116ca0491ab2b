"""Sessions and turns: every rule that needs a store, written once for all doors."""
