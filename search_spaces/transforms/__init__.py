"""Applying a plan to a model, and building a model's search space."""
