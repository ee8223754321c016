"""The data set's types, and what all formats share."""
