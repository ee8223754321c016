"""Choosing the file that a search delivers: the reference, the front's files, the test veto and the verdict."""
