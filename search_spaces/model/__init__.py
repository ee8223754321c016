"""Building and validating detectors."""
