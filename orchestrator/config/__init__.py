"""Settings: their schema, loading, presets and the step schedule."""
