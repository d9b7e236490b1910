"""Files, the shell, the machine and its clock."""
