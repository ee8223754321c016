"""The runtimes in which a model can run."""
