"""Benchmarks and checks for developers. Run them from the root of the checkout, as `python -m tools.NAME`."""
