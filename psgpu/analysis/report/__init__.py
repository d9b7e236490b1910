"""The HTML page of `psgpu-dump report`."""
