"""The server's storage for uploaded data sets and models."""
