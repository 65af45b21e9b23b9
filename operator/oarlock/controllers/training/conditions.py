"""A TrainingJob's conditions, in words that say what it is waiting for."""

from collections.abc import Iterable

from oarlock.api.training import TrainingJob
from oarlock.controllers.pod import Problem
from oarlock.controllers.statuses import Finding
from oarlock.coordinator.failures import Outcome
from oarlock.coordinator.job import Job
from oarlock_workers.agent.protocol import Notice

SUSPENDED = [
    Finding("Scheduled", False, "Suspended", "spec.suspend is true"),
    Finding("Running", False, "Suspended", "spec.suspend is true"),
]
STARTING = Finding("Running", False, "Pending", "Its workers are starting")


def waiting(scheduled: Finding) -> Finding:
    return Finding("Running", False, "Pending", scheduled.message)


def running_finding(job: Job, problem: Problem | None) -> Finding:
    workers = f"{len(job.trainers)} worker{'s' * (len(job.trainers) != 1)}"
    if job.ending in (None, Notice.CHANGE):
        aside = f". Another cannot start: {problem.message}" if problem else ""
        return Finding("Running", True, "Training", f"Training with {workers}{aside}")
    if problem:
        return Finding("Running", False, problem.reason, problem.message, warning=True)
    if not job.trainers:
        return STARTING
    if job.ending is Notice.STOP:
        return Finding("Running", False, "Stopping", "Its workers have been given notice")
    latest = job.ledger.history[0] if job.ledger.history else None
    is_recent = latest and latest.time.timestamp() >= job.began_at - 1
    return Finding("Running", False, "Restarting", latest.summary() if latest and is_recent else "Its size changes")


def final_findings(outcome: Outcome) -> list[Finding]:
    type = "Succeeded" if outcome.succeeded else "Failed"
    return [
        Finding(type, True, outcome.reason, outcome.message, warning=not outcome.succeeded),
        Finding("Running", False, type, outcome.message),
    ]


def outcome_of(resource: TrainingJob) -> Outcome | None:
    for condition in resource.status.conditions:
        if condition.type in ("Succeeded", "Failed") and condition.status == "True":
            return Outcome(condition.type == "Succeeded", condition.reason, condition.message)
    return None


def state_of(findings: Iterable[Finding]) -> str:
    """One word for `kubectl get`."""
    by_type = {finding.type: finding for finding in findings}
    running, scheduled = by_type["Running"], by_type.get("Scheduled")
    if running.reason != "Pending":
        return "Running" if running.holds else running.reason
    return "Starting" if not scheduled or scheduled.holds else "Queued" if not scheduled.warning else scheduled.reason
