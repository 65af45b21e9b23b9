"""What a new operator makes of a job that changed while none was leading."""

from oarlock.api.training_status import Membership, TrainingJobStatus
from oarlock.coordinator.job import Job
from oarlock.coordinator.policy import Policy, Seat, Timing


def test_a_survivor_is_still_a_trainer_and_is_not_blamed_for_a_pod_that_went_meanwhile():
    membership = Membership(generation=1, pods=["gone", "survivor"], ended=False, library=True)
    job = Job(Policy(min_workers=2, max_workers=2), Timing(), TrainingJobStatus(membership=membership), 0)
    job.seat([Seat("survivor", "node", True, None)], 0)
    assert [failure.pod for failure in job.ledger.history] == ["gone"]
    assert job.library
    assert job.trains(job.members["survivor"])
    assert not job.members["survivor"].blamable
