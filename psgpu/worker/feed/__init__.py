"""From files to passes that are ready to train."""
