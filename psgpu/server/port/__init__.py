"""What every server has between its ports and its work: access, threads, limits, health and metrics."""
