from oarlock.scheduler import Action, Purpose
from tests.scheduler.world import HOUR, RACK, World, node, queue


def test_an_elastic_job_starts_at_the_largest_allowed_size_that_fits():
    world = World(7)
    world.submit("job", 2, up_to=9, step=2)
    (start,) = world.run()
    assert start.purpose is Purpose.START and len(start.seats) == 6


def test_waiting_jobs_get_their_minimum_before_anyone_grows():
    world = World(4)
    world.submit("elastic", up_to=4, priority=10)
    world.submit("rigid", 2)
    world.run()
    assert (world.size("elastic"), world.size("rigid")) == (2, 2)


def test_idle_gpus_go_to_the_smallest_job_first():
    world = World(3)
    world.submit("narrow", gpus=1, up_to=100)
    world.submit("wide", gpus=4, up_to=100)
    world.run()
    assert (world.size("narrow"), world.size("wide")) == (12, 3)


def test_a_late_job_gets_its_half_in_one_resize_and_then_all_is_quiet():
    world = World(16)
    world.submit("early", up_to=16)
    world.wait(HOUR)
    world.submit("late", up_to=16)
    world.wait(24 * HOUR)
    assert (world.size("early"), world.size("late")) == (8, 8)
    assert len(world.vacated()) == 2 and world.wake_at is None


def test_an_odd_gpu_is_not_passed_back_and_forth():
    world = World(3)
    for name in ("one", "other"):
        world.submit(name, up_to=3)
    assert len(world.wait(24 * HOUR)) == 2


def test_growth_follows_the_queues_weights():
    world = World(8, [queue("a", weight=3), queue("b")])
    world.submit("b", queue="b", up_to=8)
    world.run()
    world.submit("a", queue="a", up_to=8)
    world.wait(HOUR)
    assert (world.size("a"), world.size("b")) == (6, 2)


def test_serving_takes_gpus_at_once_and_training_grows_back_after_the_cooldown():
    world = World(4)
    world.submit("training", 2, up_to=4, step=2)
    world.run()
    world.submit("replica", endless=True)
    world.settle()
    assert world.vacated() == [("training", Action.SHRINK)] and world.size("training") == 2
    world.finish("replica")
    assert world.wait(world.policy.resize_cooldown - 1) == []
    (growth,) = world.wait(1)
    assert growth.purpose is Purpose.GROW and world.size("training") == 4


def test_a_job_starts_in_a_rack_with_room_to_grow_and_stays_in_it():
    world = World([node(f"{rack}{n}", rack=rack) for rack, size in {"a": 1, "b": 3}.items() for n in range(size)])
    world.submit("job", up_to=4, required_topology=(RACK,))
    world.wait(HOUR)
    assert world.where("job") == ["b0", "b1", "b2"]


def test_a_job_grows_onto_a_new_node():
    world = World(1)
    world.submit("job", up_to=4)
    world.wait(HOUR)
    world.put_node(node("new"))
    world.run()
    assert world.size("job") == 2
