"""Converting an fp32 graph to a lower precision, with each runtime's own tools."""
