"""Building students from a teacher, and distilling it into them."""
