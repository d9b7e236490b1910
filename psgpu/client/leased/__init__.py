"""What only the holder of the writer lease does: saving, loading, shrinking and publishing whole tables."""
