"""The two ways in which a run is cut short: for good, or until the next generation."""

import re


class TrainingError(Exception):
    """What a restart would not mend. Under Oarlock it fails the job at once, with `reason` in its condition."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Interrupted(Exception):
    """The generation was aborted, so nothing that its collectives returned since may be used."""


# Gloo raises plain RuntimeErrors, known only by the source file or the backend that they name.
_FROM_A_BACKEND = re.compile(r"gloo[/\\]|\bGloo\b|\bNCCL\b")


def is_collective_failure(error: BaseException) -> bool:
    from torch.distributed import DistError

    if isinstance(error, Interrupted | DistError):
        return True
    if isinstance(error, RuntimeError) and _FROM_A_BACKEND.search(str(error)):
        return True
    return error.__cause__ is not None and is_collective_failure(error.__cause__)
