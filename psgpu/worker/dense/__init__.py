"""The dense model: its step, its optimizer and its root scope."""
