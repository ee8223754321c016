"""`data check` and `data prepare`."""
