"""From files to numbered passes, and the cache of those."""
