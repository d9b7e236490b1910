"""One writer for each directory, on any number of machines."""
