"""Metrics, and what can be learned from dumps."""
