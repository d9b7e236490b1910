"""Paddle's fleet descriptor, feed description and trainer description."""
