"""The gRPC server that holds one shard of the tables."""
