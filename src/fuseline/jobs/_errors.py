"""These errors end a job that has neither returned a result nor raised an exception of its own."""

import queue

from fuseline.errors import FuselineError


class JobError(FuselineError):
    """Base of the service's errors. Alone, it stands for what could not cross to or from a worker."""


class UnknownJobError(JobError, LookupError):
    """No job has been registered under that name."""


class QueueFullError(JobError, queue.Full):
    """The service holds as many waiting jobs as it may."""


class JobTimeoutError(JobError, TimeoutError):
    """A job did not end in the time that its hints allow."""


class WorkerLostError(JobError, RuntimeError):
    """A worker died, or its device failed, on each attempt at a job."""


class ServiceClosedError(JobError, RuntimeError):
    """The service has been closed."""
