"""What the first lines of a line format show: which format it is, and its slots."""
