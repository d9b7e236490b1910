"""A parser for each format of click log."""
