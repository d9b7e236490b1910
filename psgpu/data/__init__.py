"""File formats to columns."""
