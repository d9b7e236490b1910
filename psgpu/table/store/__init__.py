"""Where a server keeps a table's rows."""
