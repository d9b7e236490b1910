"""Paddle's saved sparse tables, read and written."""
