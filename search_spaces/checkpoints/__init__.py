"""Reading .pt checkpoints as plain data."""
