"""The error for workers that disagree. A worker that is lost raises the job service's error."""

from fuseline.errors import FuselineError


class WorkerMismatchError(FuselineError, RuntimeError):
    """The workers did not all make the same calls, on arrays of the same shapes and dtypes."""
