"""Child processes, their channels to the launcher, and the meeting of launchers."""
