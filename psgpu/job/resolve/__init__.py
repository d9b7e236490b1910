"""From what the user asked for to a plan in which everything is decided."""
