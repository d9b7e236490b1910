"""What is made of parsed samples, whatever their format: labels, buckets, crosses, trimmed keys, dense values."""
