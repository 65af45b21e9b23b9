import math

import pytest

from oarlock.simulator.faults import NodeEvent
from oarlock.simulator.fifo import replay_fifo
from oarlock.simulator.job_replay import RESUME_SECONDS
from oarlock.simulator.job_trace import Job
from oarlock.simulator.pool import NOTICE_SECONDS, Pool


def test_an_elastic_job_grows_at_the_assumed_efficiency():
    pool = Pool([Job(0, 1600, 16)], nodes=4, faults=[], efficiency=0.8)
    pool.run_until(math.inf)
    assert pool.finishes == [pytest.approx(1000)]


def test_a_replica_gets_its_gpus_once_training_has_shrunk_and_training_grows_back():
    pool, placed = Pool([Job(0, 1e6, 16)], nodes=4, faults=[], efficiency=0.8), []
    pool.run_until(1000)
    pool.add_replica("replica", 4, placed.append, lambda: None)
    pool.run_until(2000)
    pool.remove_replica("replica")
    pool.run_until(3000)
    assert placed == [1000 + NOTICE_SECONDS]
    assert [gpus for _, *gpus in pool.held[1:]] == [[32, 0], [24, 4], [32, 0]]


def test_a_job_on_a_failed_node_waits_for_it_and_keeps_its_progress_under_either_policy():
    jobs, faults = [Job(0, 1000, 8)], [NodeEvent(400, 0, down=True), NodeEvent(500, 0, down=False)]
    pool = Pool(jobs, nodes=1, faults=faults, efficiency=0.8)
    pool.run_until(math.inf)
    assert pool.finishes == replay_fifo(jobs, 1, strict=False, faults=faults) == [1100 + RESUME_SECONDS]
