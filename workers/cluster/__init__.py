"""The only package that imports Ray: starting it, and running jobs and whole searches on it."""
