"""The server: its HTTP API, its queue of searches, and the supervisor that runs them on Ray."""

DEFAULT_PORT = 8470
