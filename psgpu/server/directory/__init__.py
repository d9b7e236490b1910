"""A server's data directory: opening it, upgrading it, and moving it to another number of shards."""
