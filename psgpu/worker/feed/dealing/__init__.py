"""From a numbered pass to its steps."""
