"""The formats that have one sample on each line of text."""
