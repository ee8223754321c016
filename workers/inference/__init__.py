"""Evaluating, timing and exporting models."""
