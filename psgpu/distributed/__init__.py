"""Process groups, collectives, the rendezvous of launchers, and the device with its streams."""
