"""One reader for each annotation format, and the lookup of files and splits that they share."""
