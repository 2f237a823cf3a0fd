"""The errors that a user can cause. Each is one message with the cause and the next thing to try."""


class FlopsanError(Exception):
    """Bad usage or unreadable input."""

    exit_status = 2


class JobError(FlopsanError):
    """The job itself crashed or hung."""

    exit_status = 3
