"""The gRPC server and the sharding client."""
