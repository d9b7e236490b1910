"""Permutation importance: scoring samples again and again, each time with one input taken from other samples."""
