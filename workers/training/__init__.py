"""The training loop, and training on labels."""
