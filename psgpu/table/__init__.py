"""Row layout, rules, key index and the host store."""
