"""Training and tabulating given models and plans."""
