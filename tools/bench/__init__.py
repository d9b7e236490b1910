"""The benchmark. Each probe runs in a process of its own and prints its figures as JSON."""
