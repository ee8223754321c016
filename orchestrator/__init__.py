"""What to try next and what happened: strategies, early stopping, the store and the report."""
