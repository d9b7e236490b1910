"""One column of a table to numbers, keys, lists or times."""
