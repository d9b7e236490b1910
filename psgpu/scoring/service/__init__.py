"""psgpu-score: the Open Inference Protocol over gRPC and HTTP."""
