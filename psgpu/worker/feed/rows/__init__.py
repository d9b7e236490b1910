"""The rows of passes: pulling them, keeping them on the device, and writing them back."""
