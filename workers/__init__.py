"""What one machine does: read data, train, distil, evaluate and export."""
