"""Faults that users of comparable schedulers have reported."""

import pytest

from oarlock.scheduler import Action, Reason, shape_from, why_delegated
from tests.scheduler.world import HOUR, World, node, queue


def test_an_eviction_that_cannot_make_room_is_not_made_and_blocks_nobody():
    world = World(4)
    for name in world.nodes:
        world.foreign(name, 6)
        world.submit(f"low-{name}", gpus=2, on=[name])
    world.submit("large", priority=10)
    assert world.wait(24 * HOUR) == []

    world.finish("low-n0")
    world.submit("small", gpus=2)
    world.run()
    assert world.where("small") == ["n0"] and world.vacated() == []


def test_a_finished_jobs_gpus_stay_taken_until_its_pods_are_gone():
    world = World(1)
    world.submit("first", on=["n0"])
    world.finish("first", slowly=True)
    world.submit("second")
    assert world.wait(HOUR, exits=False) == []
    world.settle()
    assert world.running() == {"second"}


def test_of_two_queues_that_want_the_one_free_node_one_is_admitted():
    world = World(1, [queue("a", 8), queue("b", 8)])
    world.submit("from-a", queue="a")
    world.submit("from-b", queue="b")
    assert len(world.wait(HOUR)) == 1


@pytest.mark.parametrize("restart", [False, True])
def test_freed_space_is_held_for_the_preemptor_and_not_taken_back_by_a_victim(restart):
    world = World(2)
    world.submit("quick", on=["n0"], notice=0)
    world.submit("slow", on=["n1"], notice=600)
    world.submit("urgent", pods=2, priority=10)
    world.run()
    world.release(*[key for key in world.leaving() if world.pods[key].gang == "quick"])
    if restart:
        world.restart()
    assert world.wait(500, exits=False) == []
    world.wait(HOUR)
    assert world.running() == {"urgent"} and len(world.vacated()) == 2


def test_exactly_one_worker_of_an_elastic_job_leaves_for_a_one_pod_preemptor():
    world = World([node("n0", 11)])
    world.submit("elastic", gpus=1, up_to=11)
    world.run()
    world.submit("urgent", gpus=1, priority=10)
    world.wait(HOUR)
    assert (world.size("elastic"), world.size("urgent")) == (10, 1)
    assert world.vacated() == [("elastic", Action.SHRINK)]


@pytest.mark.parametrize("lifetime", [200, 1000])
@pytest.mark.parametrize("can_yield", [False, True])
@pytest.mark.parametrize("limit", ["nodes", "quota"])
def test_a_large_gang_behind_an_endless_stream_of_small_jobs_starts_in_bounded_time(limit, can_yield, lifetime):
    queues = [queue("default", 16, borrow=0)] if limit == "quota" else []
    world = World(4 if queues else 2, queues, reserve_after=1000, overdue_after=3000)
    world.submit("small-0", gpus=4, can_yield=can_yield)
    world.run()
    world.submit("large", pods=2)
    for number in range(1, 200):
        world.submit(f"small-{number}", gpus=4, can_yield=can_yield)
        world.wait(lifetime / 2)
        if "large" in world.running():
            break
        for gang in sorted(world.running()):
            if world.now - world.started[gang] >= lifetime:
                world.finish(gang)
    assert world.started["large"] <= 3000 + 2 * lifetime


def test_a_node_whose_allocatable_dropped_below_its_use_is_full():
    world = World(1)
    world.submit("resident", on=["n0"])
    world.put_node(node("n0", gpus=6))
    world.submit("newcomer", gpus=6)
    assert world.run() == [] and world.reasons["newcomer"] is Reason.NO_ROOM


def test_a_job_whose_volume_never_binds_affects_no_other():
    stuck = {"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "never"}}]}}
    assert "never" in why_delegated(stuck) and shape_from(stuck)
    world = World(2)
    world.submit("stuck", priority=10, excluded_nodes=frozenset(world.nodes))  # kube-scheduler refused both.
    world.wait(24 * HOUR)
    world.submit("other", pods=2)
    world.wait(24 * HOUR)
    assert world.running() == {"other"} and world.vacated() == []


def test_of_two_pods_with_room_for_one_none_is_ever_bound():
    world = World(2)
    world.foreign("n0", 1)
    world.submit("pair", pods=2)
    for _ in range(20):
        world.release(world.foreign("n1", 0))
        world.restart()
        assert world.wait(HOUR) == []


def test_a_gang_of_which_only_half_can_exist_holds_no_gpu():
    world = World(2)
    world.submit("half", pods=2)
    world.run()
    world.finish("half")  # Its second pod was refused, so the operator withdraws the gang.
    world.submit("other", pods=2)
    world.run()
    assert world.running() == {"other"}


def test_only_jobs_that_the_quota_could_pay_for_ask_for_more_nodes():
    world = World(1, [queue("default", 24, borrow=0)])
    for number in range(6):
        world.now += 1
        world.submit(f"job-{number}")
        world.run()
    assert [job for job, reason in world.reasons.items() if reason.more_nodes_help] == ["job-1", "job-2"]
    assert world.reasons["job-3"] is Reason.QUOTA

    world.finish("job-1")
    world.run()
    assert sorted(job for job, reason in world.reasons.items() if reason.more_nodes_help) == ["job-2", "job-3"]
    world.put_queue(queue("default", 8, borrow=0))
    world.run()
    assert set(world.reasons.values()) == {Reason.QUOTA}
