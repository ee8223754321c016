"""Starting and resuming a run. This package imports torch and Ray, so callers import it lazily."""
