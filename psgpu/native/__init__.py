"""Compiled building blocks that know nothing of click logs: kernels, ragged arrays, pages and the key index."""
