"""A table's rows in a checkpoint or a publication."""
