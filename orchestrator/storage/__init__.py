"""A run on disk: its manifest, tables, log and lifecycle."""
