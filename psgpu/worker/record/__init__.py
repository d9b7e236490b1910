"""What follows from the steps: statistics, dumps and predictions."""
