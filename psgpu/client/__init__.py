"""Pulling, pushing and maintaining tables through their servers."""
