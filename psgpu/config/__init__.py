"""Descriptors and options as frozen, validated dataclasses."""
