"""From samples and a trained model to predictions."""
