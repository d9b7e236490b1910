"""Dump files in Paddle's format."""
