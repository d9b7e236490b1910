"""Manifests and stored tables."""
