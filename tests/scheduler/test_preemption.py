import pytest

from oarlock.scheduler import Action, Budget, Cause, Reason
from oarlock.scheduler.model import Requirement
from tests.scheduler.world import HOUR, RACK, World, node, part, queue


def guard(world, allowed):
    world.put_budget(Budget("default/guard", "default", (Requirement("app", "In", ("guarded",)),), allowed))


def guarded(pods=1, **more):
    return [part(pods, labels={"app": "guarded"}, **more)]


def test_shrinking_comes_first_then_pausing_then_evicting_the_lowest_priority():
    world = World(5)
    world.submit("evictable", on=["n0"], priority=2)
    world.submit("lowest", on=["n1"], priority=1)
    world.submit("yielding", on=["n2"], priority=3, can_yield=True, may_preempt=False)
    world.submit("elastic", on=["n3", "n4"], up_to=2, priority=4, preemptible=False)
    for number in range(3):
        world.submit(f"urgent-{number}", priority=10)
        world.settle()
    assert world.vacated() == [("elastic", Action.SHRINK), ("yielding", Action.PAUSE), ("lowest", Action.EVICT)]


def test_of_equal_victims_the_one_that_loses_least_work_goes():
    world = World(3)
    for name, hours in {"n0": 9, "n1": 1, "n2": 5}.items():
        world.submit(f"{hours}h", on=[name], started_at=-hours * HOUR)
    world.submit("urgent", priority=10)
    (eviction,) = world.run()
    assert eviction.gang == "1h" and eviction.message == "Evicted because urgent has a higher priority."


@pytest.mark.parametrize("can_yield", [False, True])
def test_a_small_preemptor_stops_a_small_gang_rather_than_a_large_one(can_yield):
    world = World(5)
    world.submit("large", 4, on=["n0", "n1", "n2", "n3"], can_yield=can_yield)
    world.submit("small", on=["n4"], can_yield=can_yield)
    world.submit("urgent", priority=10)
    assert [made.gang for made in world.run()] == ["small"]


def test_a_victim_that_a_later_one_makes_needless_is_spared():
    world = World(3)
    world.submit("cheap", on=["n0"], priority=1)
    world.submit("wide", 2, on=["n1", "n2"], priority=2)
    world.submit("urgent", 2, priority=10)
    assert [made.gang for made in world.run()] == ["wide"]


@pytest.mark.parametrize("topology", ["required_topology", "preferred_topology"])
def test_victims_are_taken_from_one_rack(topology):
    world = World([node(f"{rack}{n}", rack=rack) for rack in "ab" for n in range(2)])
    for name, priority in {"a0": 1, "a1": 20, "b0": 2, "b1": 2}.items():
        world.submit(name, on=[name], priority=priority)
    world.submit("urgent", 2, priority=10, **{topology: (RACK,)})
    assert sorted(made.gang for made in world.run()) == ["b0", "b1"]


@pytest.mark.parametrize(
    ("resident", "newcomer"),
    [
        ({"priority": 10}, {"priority": 10}),
        ({"priority": 11, "can_yield": True}, {"priority": 10}),
        ({"preemptible": False, "can_yield": True}, {"priority": 10}),
        ({"can_yield": True}, {"priority": 10, "may_preempt": False}),
    ],
)
def test_a_gang_is_left_alone_however_long_another_waits(resident, newcomer):
    world = World(1)
    world.submit("resident", on=["n0"], **resident)
    world.submit("newcomer", **newcomer)
    assert world.wait(100 * HOUR) == []


def test_a_gang_gets_its_minimum_run_time():
    world = World(1)
    world.submit("resident")
    world.run()
    world.submit("urgent", priority=10)
    assert world.wait(world.policy.min_run_time - 1) == []
    world.restart()
    world.wait(1)
    assert world.running() == {"urgent"}


@pytest.mark.parametrize("limit", ["nodes", "quota"])
def test_a_stream_of_young_jobs_does_not_keep_a_higher_priority_out(limit):
    world = World(4, [queue("default", 16, borrow=0)]) if limit == "quota" else World(2)
    for number in range(10):
        world.submit(f"low-{number}", gpus=4)
        world.wait(100)
        if number >= 2 and f"low-{number - 2}" in world.running():
            world.finish(f"low-{number - 2}")
        if number == 2:
            world.submit("urgent", 2, priority=10)
    assert world.started["urgent"] <= 300 + world.policy.min_run_time


def test_no_more_victims_are_taken_while_the_first_are_leaving():
    world = World(3)
    for name in world.nodes:
        world.submit(name, on=[name], notice=600)
    world.submit("urgent", priority=10)
    for _ in range(5):
        world.wait(100, exits=False)
        world.restart()
    assert len(world.vacated()) == 1


def test_a_victim_that_never_leaves_is_not_waited_for_for_ever():
    world = World(2)
    for name in world.nodes:
        world.submit(name, on=[name])
    world.submit("urgent", priority=10)
    world.run()
    stuck = set(world.leaving())
    world.wait(30 + world.policy.exit_patience, exits=False)
    world.release(*set(world.leaving()) - stuck)
    world.run()
    assert world.running() == {"urgent"}


def test_a_higher_priority_takes_over_room_that_is_being_cleared():
    world = World(1)
    world.submit("low", on=["n0"])
    for name, priority in {"high": 10, "higher": 20}.items():
        world.submit(name, priority=priority)
        world.run()
    world.settle()
    assert world.running() == {"higher"} and world.reasons["high"] is Reason.NO_ROOM


def test_a_preemptor_that_is_deleted_gives_up_its_hold():
    world = World(1)
    world.submit("low", on=["n0"])
    world.submit("urgent", priority=10)
    world.run()
    world.finish("urgent")
    world.settle()
    assert world.running() == {"low"}


def test_a_budget_counts_all_victims_together_and_is_tried_again_when_it_grows():
    world = World(3)
    for name in world.nodes:
        world.submit(name, parts=guarded(), on=[name])
    guard(world, 1)
    world.submit("urgent", 2, priority=10)
    assert world.wait(HOUR) == []
    guard(world, 2)
    assert len(world.run()) == 2


def test_a_dearer_victim_is_found_behind_many_that_a_budget_protects():
    world = World(40)
    for name in world.nodes:
        world.submit(name, parts=[part()] if name == "n39" else guarded(), on=[name], priority=name == "n39")
    guard(world, 1)
    world.submit("urgent", 2, priority=10)
    assert "n39" in [made.gang for made in world.run()]


def test_a_budget_limits_a_shrink_and_is_not_spent_twice():
    world = World(3)
    world.submit("elastic", parts=guarded(up_to=3), on=world.nodes)
    guard(world, 1)
    for name in ("first", "second"):
        world.submit(name, priority=10)
        world.run()
    assert world.size("elastic") == 2


def test_a_short_job_pauses_a_long_one_which_then_resumes():
    world = World(1)
    world.submit("long", on=["n0"], can_yield=True, started_at=-10 * HOUR)
    world.submit("short")
    pause, _ = world.settle()
    assert (pause.action, pause.cause) == (Action.PAUSE, Cause.TURN)
    assert world.snapshot.progress("long") == (10 * HOUR, None)
    world.finish("short")
    world.run()
    assert world.running() == {"long"}


def test_two_long_jobs_take_few_turns_and_both_get_on():
    world = World(1)
    for name in ("one", "other"):
        world.submit(name, can_yield=True)
    world.wait(10 * HOUR)
    assert 2 <= len(world.vacated()) <= 8
    assert all(world.snapshot.progress(name).service > HOUR for name in world.gangs)


def test_a_job_that_can_yield_backfills_a_reservation_and_one_that_cannot_does_not():
    world = World(2)
    world.submit("resident", on=["n0"])
    world.submit("large", 2)
    world.wait(2 * HOUR)
    world.submit("firm")
    assert world.run() == []
    assert "kept for a job that has waited longer" in world.explain("firm").why
    world.submit("yielding", can_yield=True)
    world.wait(10 * HOUR)
    assert world.running() == {"resident", "yielding"}
    world.finish("resident")
    world.settle()
    assert world.running() == {"large"}


def test_nothing_is_reserved_behind_a_replica_that_never_finishes():
    world = World(2)
    world.submit("replica", on=["n0"], endless=True)
    world.submit("large", 2)
    world.wait(24 * HOUR)
    world.submit("small")
    world.run()
    assert "small" in world.running()


@pytest.mark.parametrize("can_yield", [True, False])
def test_only_a_job_that_loses_nothing_is_moved_to_free_a_whole_node(can_yield):
    world = World(2)
    for name in world.nodes:
        world.submit(name, gpus=4, on=[name], can_yield=can_yield, started_at=-600)
    world.submit("whole")
    world.settle()
    assert [action for _, action in world.vacated()] == [Action.MOVE] * can_yield
    assert len(world.running()) == 2 + can_yield


def test_the_room_that_a_job_moves_to_is_held_for_it():
    world = World(2)
    for name in world.nodes:
        world.submit(name, gpus=4, on=[name], can_yield=True, started_at=-600)
    world.submit("whole")
    world.run()
    world.submit("thief", gpus=4, may_preempt=False)
    world.settle()
    assert world.running() == {"n0", "n1", "whole"}
