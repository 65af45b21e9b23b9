"""The state machine alone, in virtual time."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.coordinator.failures import FREE_IN_A_ROW, nodes_to_avoid
from oarlock_workers.agent.protocol import Phase
from tests.coordinator.simulated import SimulatedJob

either_kind = pytest.mark.parametrize("library", [False, True], ids=["unchanged", "library"])
FAULTS = st.sampled_from(["crash", "kill", "notice", "drop", "operator", "grow", "deaf", "turn", "turn", "second"])


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.booleans(),
    st.sampled_from([(1, 4, 1), (2, 4, 2), (3, 3, 1)]),
    st.lists(st.tuples(FAULTS, st.integers(0, 3)), max_size=30),
)
def test_under_any_faults_two_generations_are_never_live_and_the_job_comes_back_whole(library, sizes, faults):
    low, high, multiple = sizes
    job = SimulatedJob(
        low,
        high,
        library=library,
        multiple_of=multiple,
        max_restarts=99,
        backoff_seconds=0,
        recovery_seconds=5,
        notice_seconds=5,
    )
    job.size = low
    job.run(2)
    for fault, index in faults:
        name = [*job.seats][index % len(job.seats)]
        if fault == "crash":
            job.agents[name].crash(1)
        elif fault == "kill":
            job.kill(name)
            job.seats[name] = job.seats[name]._replace(node_ready=False)
        elif fault == "notice":
            job.give_notice(name)
        elif fault == "drop":
            job.drop_connection(name)
        elif fault == "operator":
            job.restart_operator()
        elif fault == "grow":
            job.size = high
        elif fault == "deaf":
            job.agents[name].deaf = True
            job.agents[[*job.seats][index % len(job.seats) - 1]].crash(1)
        elif fault == "turn":
            job.turn()
        else:
            job.run(1)
    job.run(25)
    for agent in job.agents.values():
        if agent.deaf and job.job.ending:
            agent.join()
    job.run(15)
    assert len(job.trainers) == job.size
    for name in job.trainers:
        state = job.agents[name].state
        assert name not in job.dead
        assert (state.generation, state.alive, state.stepping) == (job.job.generation, 1, library)
    if not any(fault in ("crash", "deaf") for fault, _ in faults):
        assert job.job.ledger.restarts.user == 0


@either_kind
def test_a_worker_that_only_the_operator_cannot_reach_is_left_alone(library):
    job = SimulatedJob(3, library=library).run(2)
    generation, name = job.job.generation, job.trainers[1]
    job.cut_off.add(name)
    job.drop_connection(name)
    job.seats[name] = job.seats[name]._replace(node_ready=False)
    job.run(900)
    assert (job.job.generation, len(job.trainers), job.failures) == (generation, 3, [])


def test_a_lone_worker_is_given_up_only_once_its_node_is_down_too():
    job = SimulatedJob(1).run(2)
    job.kill("worker-0")
    assert job.run(100).failures == []
    job.seats["worker-0"] = job.seats["worker-0"]._replace(node_ready=False)
    assert job.run(2).failures == [("Infrastructure", "NodeLost", 0)]
    assert job.trainers == ["worker-1"]


@either_kind
def test_evictions_spend_no_budget_however_many(library):
    job = SimulatedJob(2, library=library, max_restarts=1).run(2)
    for _ in range(20):
        job.give_notice(job.trainers[0])
        job.run(3)
    assert job.job.ledger.restarts.model_dump() == {"user": 0, "infrastructure": 0, "preemption": 20}


def test_the_wait_before_a_restart_doubles():
    job = SimulatedJob(2, max_restarts=9, backoff_seconds=4).run(2)
    waits = []
    for _ in range(3):
        job.agents[job.trainers[0]].crash(1)
        job.turn()
        crashed = job.now
        while not job.run(1).trainers:
            pass
        waits.append(job.now - crashed)
    assert waits == [4, 8, 16]


def test_a_peers_broken_connection_is_not_blamed_even_if_it_is_reported_first_or_has_a_fatal_code():
    job = SimulatedJob(3, fatal_exit_codes=(1,)).run(2)
    job.agents["worker-0"].crash(1, "RuntimeError: Connection closed by peer [10.0.0.3]:4312")
    job.run(2).agents["worker-2"].crash(139)
    assert job.run(5).failures == [("User", "Error", 2)]
    assert not job.job.outcome


def test_a_script_that_keeps_killing_itself_ends_up_spending_its_budget():
    job = SimulatedJob(1, max_restarts=0, backoff_seconds=0).run(2)
    for _ in range(FREE_IN_A_ROW + 1):
        assert not job.job.outcome
        job.agents[job.trainers[0]].crash(137)
        job.run(2)
    assert job.job.outcome.reason == "RestartsExhausted"


def test_a_node_with_hardware_errors_is_avoided_and_its_worker_replaced():
    job = SimulatedJob(2, max_restarts=0).run(2)
    for _ in range(2):
        job.agents["worker-1"].crash(1, "CUDA error: uncorrectable ECC error encountered")
        job.run(5)
    assert nodes_to_avoid(job.job.ledger.history) == {"node-worker-1"}
    assert job.trainers == ["worker-0", "worker-2"]


@pytest.mark.parametrize("phase", [Phase.START, Phase.PAUSE])
def test_a_long_first_step_evaluation_or_save_is_no_hang(phase):
    job = SimulatedJob(3, library=True, hang_seconds=20).run(5)
    job.stepping, job.reports["worker-1"] = False, {"phase": phase}
    assert job.run(600).failures == []
    job.reports["worker-1"] = {"phase": Phase.COMPUTE}
    assert job.run(22).failures == [("Infrastructure", "Hung", 1)]


def test_only_a_rank_that_stays_slow_is_named():
    job = SimulatedJob(3, library=True).run(5)
    for _ in range(5):
        job.reports["worker-2"] = {"busy": 0.9}
        job.run(40).reports.clear()
        job.run(2)
    assert not job.job.events
    job.reports["worker-2"] = {"busy": 0.9}
    assert job.run(65).job.slow_worker == "Rank 2 (pod worker-2 on node node-worker-2)"
    assert len(job.trainers) == 3


def test_goodput_leaves_out_stalls_and_steps_that_are_done_again():
    job = SimulatedJob(2, library=True).run(100)
    assert job.job.tracker.summary().goodput == pytest.approx(1, abs=0.03)
    job.agents["worker-0"].crash(137)
    job.stepping = False
    job.run(50)
    job.stepping, job.step = True, 50
    assert job.run(50).job.tracker.summary().goodput == pytest.approx(0.5, abs=0.03)
