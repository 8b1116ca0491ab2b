"""Measurements of turnkeep. `python -m benchmarks --help` lists them."""
