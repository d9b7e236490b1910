"""One training process: the pass loop, the dense step and the root scope."""
