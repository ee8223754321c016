"""What differs between heads: labels, loss, decoding and metrics."""
