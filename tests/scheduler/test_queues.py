import dataclasses

import pytest

from oarlock.scheduler import Cause, Queue, Reason, Usage
from tests.scheduler.world import GPU, HOUR, World, part, queue


def fill(world, name, jobs, **traits):
    for number in range(jobs):
        world.submit(f"{name}-{number}", queue=name, **traits)


def test_with_no_queue_defined_any_name_works():
    world = World(1)
    world.submit("job", queue="research")
    world.run()
    assert world.running() == {"job"}


def test_a_queue_borrows_idle_gpus_up_to_its_limit():
    world = World(5, [queue("a", 8, borrow=16), queue("b", 32)])
    fill(world, "a", 5)
    world.submit("huge", 4, queue="a")
    world.run()
    assert world.snapshot.allocated("a")[GPU] == 24
    assert (world.reasons["a-4"], world.reasons["huge"]) == (Reason.QUOTA, Reason.EXCEEDS_QUOTA)


def test_a_limit_holds_for_any_resource_and_for_growth():
    world = World(2, [Queue("default", {"cpu": 4000}, {"cpu": 2000})])
    world.submit("elastic", parts=[part(gpus=1, cpu=2, up_to=16)])
    world.wait(HOUR)
    assert world.size("elastic") == 3


def test_quota_comes_back_only_when_the_pods_are_gone():
    world = World(2, [queue("default", 8, borrow=0)])
    world.submit("first", on=["n0"])
    world.finish("first", slowly=True)
    world.submit("second")
    assert world.run() == []
    assert len(world.settle()) == 1


@pytest.mark.parametrize("traits", [{"priority": 100}, {"preemptible": False}])
def test_a_guarantee_is_reclaimed_from_any_borrower_but_no_further(traits):
    world = World(4, [queue("a", 16), queue("b", 16)])
    fill(world, "a", 4, **traits)
    world.wait(HOUR)
    fill(world, "b", 4)
    made = world.wait(24 * HOUR)
    assert (world.gpus_of("a"), world.gpus_of("b")) == (16, 16)
    assert [decision.cause for decision in made[:2]] == [Cause.RECLAIM] * 2 and len(made) == 4


def test_priority_does_not_reach_into_another_queues_guarantee():
    world = World(2, [queue("a", 8), queue("b")])
    fill(world, "a", 2)
    world.wait(HOUR)
    fill(world, "b", 2, priority=100)
    world.wait(24 * HOUR)
    assert (world.gpus_of("a"), world.gpus_of("b"), len(world.vacated())) == (8, 8, 1)


def test_priority_makes_room_in_a_full_quota_though_nodes_are_free():
    world = World(4, [queue("a", 16, borrow=0), queue("b")])
    world.submit("bystander", queue="b", priority=-1)
    fill(world, "a", 2)
    world.wait(HOUR)
    world.submit("urgent", queue="a", priority=10)
    world.settle()
    assert {"urgent", "bystander"} < world.running() and len(world.vacated()) == 1


def test_idle_gpus_are_shared_by_weight():
    world = World(8, [queue("a", weight=3), queue("b")])
    fill(world, "a", 8)
    fill(world, "b", 8)
    world.run()
    assert (world.gpus_of("a"), world.gpus_of("b")) == (48, 16)


def test_shares_follow_the_weights_under_a_backlog_that_is_long_overdue():
    world = World(4, [queue("a"), queue("b", weight=3)])
    fill(world, "a", 200)
    world.wait(10 * HOUR)
    fill(world, "b", 200)
    served = {"a": 0, "b": 0}
    for _ in range(48):
        for gang in sorted(world.running()):
            served[gang[0]] += 1
            world.finish(gang)
            world.wait(HOUR / 4)
    assert 2.5 < served["b"] / served["a"] < 5


@pytest.mark.parametrize(("days_later", "winner"), [(0, "b-0"), (40, "a-0")])
def test_past_use_counts_against_a_queue_across_a_restart_and_fades(days_later, winner):
    world = World(1, [queue("a"), queue("b")])
    world.submit("earlier", queue="a")
    world.wait(24 * HOUR)
    world.finish("earlier")
    world.run()
    assert world.snapshot.usage("a", world.now).average == pytest.approx(4)
    world.wait(days_later * 24 * HOUR)
    world.restart()
    fill(world, "a", 1)
    fill(world, "b", 1)
    world.run()
    assert world.running() == {winner}


def test_stored_use_catches_up_with_what_is_found_running():
    world = World(1)
    world.snapshot.put_queue(queue("a"), Usage(average=0, at=-24 * HOUR))
    world.submit("job", queue="a", on=["n0"])
    assert world.snapshot.usage("a", 0).average == pytest.approx(4)


def test_a_queue_below_its_share_pauses_jobs_that_can_yield():
    world = World(4, [queue("a"), queue("b")])
    fill(world, "a", 4, can_yield=True)
    world.wait(600)
    fill(world, "b", 4)
    world.wait(600)
    assert (world.gpus_of("a"), world.gpus_of("b")) == (16, 16)


def test_a_gang_waits_for_a_queue_that_is_missing_or_closed_to_it():
    world = World(2, [queue("private", 8, namespaces=frozenset({"owners"}))])
    world.submit("lost", queue="typo")
    world.submit("intruder", queue="private")
    assert world.run() == []
    assert world.reasons == {"lost": Reason.UNKNOWN_QUEUE, "intruder": Reason.NAMESPACE_NOT_ALLOWED}
    assert not any(reason.more_nodes_help for reason in world.reasons.values())
    world.put_queue(queue("typo"))
    world.run()
    assert world.running() == {"lost"}


def test_naming_no_queue_does_not_dodge_the_namespaces_quota():
    world = World(4, [queue("team", 8, borrow=0, namespaces=frozenset({"team"})), queue("default")])
    for name in ("first", "second"):
        world.submit(name, namespace="team")
    world.submit("outsider", namespace="elsewhere")
    world.run()
    assert world.running() == {"first", "outsider"} and world.snapshot.queue_of("outsider") == "default"


def test_a_gang_that_no_queue_takes_runs_on_idle_gpus_and_gives_them_back():
    world = World(1, [queue("a", 8)])
    world.submit("stray", priority=100)
    world.wait(HOUR)
    assert world.running() == {"stray"}
    fill(world, "a", 1)
    world.wait(HOUR)
    assert world.running() == {"a-0"}


def test_running_gangs_are_charged_to_a_queue_that_appears_or_that_they_move_to():
    world = World(1)
    world.submit("job", queue="a", on=["n0"])
    for name in "ab":
        world.put_queue(queue(name))
    assert world.snapshot.allocated("a")[GPU] == 8
    world.put_gang(dataclasses.replace(world.gangs["job"], queue="b"))
    assert world.snapshot.allocated("a") == {} and world.snapshot.allocated("b")[GPU] == 8
    world.remove_queue("b")
    assert world.wait(HOUR) == []
