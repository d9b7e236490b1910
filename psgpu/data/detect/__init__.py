"""What the first rows of the data say about its format and its columns."""
