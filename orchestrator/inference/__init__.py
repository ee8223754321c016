"""Exporting and running the models of a run."""
