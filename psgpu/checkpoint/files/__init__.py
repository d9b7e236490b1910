"""Files that carry their own checksums."""
