"""One shard of the tables: what it holds, and the calls that it answers."""
