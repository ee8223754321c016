"""The machine's cache of files that can be rebuilt."""
