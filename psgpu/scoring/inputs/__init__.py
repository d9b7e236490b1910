"""From the raw columns of a caller, in Python or in a request, to samples."""
