"""Process groups, collectives, and the device with its streams."""
