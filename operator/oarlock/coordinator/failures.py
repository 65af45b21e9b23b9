"""Whose fault a failure is, and what it costs."""

import re
import signal
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from oarlock.api.training_status import Cause, Failure, Restarts
from oarlock.coordinator.policy import Policy
from oarlock_workers.agent import protocol
from oarlock_workers.agent.protocol import Trouble

DEADLINE_EXCEEDED = "DeadlineExceeded"
HISTORY = 10
FREE_IN_A_ROW = 5
MAX_BACKOFF_SECONDS = 300
_STRIKES_TO_AVOID = 3

_FROM_OUTSIDE = {128 + signal.SIGKILL, 128 + signal.SIGTERM}
_HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink) error|fallen off the bus|\bXid\b|GPU is lost|GPU requires reset|"
    r"busy or unavailable|CUDA driver initialization failed|HW Exception by GPU"
)
# A script can bring these about itself, so they are free only while the job also gets somewhere.
_DOUBTFUL = {"Killed", "Hung", "Frozen", "CommunicationError"}


class Outcome(NamedTuple):
    succeeded: bool
    reason: str
    message: str


def classify(failure: protocol.Failure) -> tuple[Cause, str]:
    if failure.trouble is Trouble.FATAL:
        return "User", failure.reason if re.fullmatch("[A-Za-z]{1,64}", failure.reason) else "FatalError"
    if failure.trouble is Trouble.OUT_OF_MEMORY:
        return "User", "OutOfMemory"
    if failure.trouble is Trouble.STOPPED:
        return "Infrastructure", "Frozen"
    if failure.exit_code in _FROM_OUTSIDE:
        return "Infrastructure", "Killed"
    if _HARDWARE.search(failure.message):
        return "Infrastructure", "HardwareError"
    if failure.second_hand:
        return "Infrastructure", "CommunicationError"
    return "User", "Error"


def nodes_to_avoid(failures: Iterable[Failure]) -> frozenset[str]:
    strikes = Counter[str]()
    for failure in failures:
        if failure.node and failure.cause == "Infrastructure" and failure.reason != "CommunicationError":
            strikes[failure.node] += 2 if failure.reason == "HardwareError" else 1
        elif failure.node and failure.reason == "Slow":
            strikes[failure.node] += _STRIKES_TO_AVOID
    return frozenset(node for node, count in strikes.items() if count >= _STRIKES_TO_AVOID)


class FailureLedger:
    def __init__(self, history: list[Failure], restarts: Restarts) -> None:
        self.history = history
        self.restarts = restarts
        self.streak = 0  # failures since the job last got somewhere
        self.launch_after = 0.0

    def charge(self, failure: Failure, policy: Policy, now: float, *, fatal: bool = False) -> Outcome | None:
        """Returns the job's end, if this is it."""
        if failure.cause != "Preemption":
            self.streak += 1
        if failure.reason in _DOUBTFUL and self.streak > FREE_IN_A_ROW:
            failure = failure.model_copy(update={"cause": "User"})
        older = [each.model_copy(update={"message": each.gist()}) for each in self.history[: HISTORY - 1]]
        self.history = [failure, *older]
        if fatal:
            return Outcome(False, failure.reason, failure.message)
        if failure.exit_code in policy.fatal_exit_codes and failure.reason != "CommunicationError":
            return Outcome(False, "FatalExitCode", failure.summary())
        if failure.cause == "User" and self.restarts.user >= policy.max_restarts:
            spent = f"All {policy.max_restarts} restarts are spent. " if policy.max_restarts else ""
            return Outcome(False, "RestartsExhausted", spent + failure.summary())
        counter = failure.cause.lower()
        self.restarts = self.restarts.model_copy(update={counter: getattr(self.restarts, counter) + 1})
        if failure.cause == "User" or (failure.cause == "Infrastructure" and self.streak > 1):
            self.launch_after = now + min(policy.backoff_seconds * 2 ** min(self.streak - 1, 20), MAX_BACKOFF_SECONDS)
        return None

    def amend(self, failure: Failure, policy: Policy, now: float) -> Outcome | None:
        """Peers notice a dead pod before the kubelet says why it died, which may turn out to be the user's fault."""
        guess = next((each for each in self.history if (each.pod, each.reason) == (failure.pod, "WorkerLost")), None)
        if guess is None or failure.reason == "WorkerLost":
            return None
        self.history = [each for each in self.history if each is not guess]
        self.restarts = self.restarts.model_copy(update={"infrastructure": self.restarts.infrastructure - 1})
        self.streak = max(self.streak - 1, 0)
        return self.charge(failure.model_copy(update={"rank": guess.rank, "node": guess.node}), policy, now)
