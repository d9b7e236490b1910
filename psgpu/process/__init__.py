"""Child processes, and their channels to the launcher."""
