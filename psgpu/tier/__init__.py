"""Rows on disk: append-only segments, an index in memory from each key to its row, and a cache of rows."""
