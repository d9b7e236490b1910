"""What the first rows of tables show: how the files are written, and what their columns hold."""
