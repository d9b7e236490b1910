"""A sparse table: the layout of its rows, the update rules, the life cycle, sharding and the store."""
