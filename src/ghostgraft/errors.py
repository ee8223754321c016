"""Expected failures, which are reported as a message. Any other exception is a bug, and keeps its traceback."""


class InputError(ValueError):
    """Invalid user input. The message names the cause, and the command line exits with status 2."""


class SearchError(RuntimeError):
    """A search could not continue. Its run can be resumed, and the command line exits with status 1."""


class NotFound(InputError):
    """The requested run, trial or file does not exist."""


class Conflict(InputError):
    """The request is invalid in the run's current state."""


class Interrupted(SearchError):
    """A search was stopped, or lost its cluster. The run is not marked as failed."""
