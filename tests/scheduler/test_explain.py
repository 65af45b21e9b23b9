from oarlock.scheduler.model import Taint
from tests.scheduler.world import HOUR, RACK, World, node, part, queue


def told(world, gang):
    world.run()
    return world.explain(gang).message


def test_a_running_or_unknown_gang_needs_no_explanation():
    world = World(1)
    world.submit("job")
    world.run()
    assert world.explain("job") is None and world.explain("nobody") is None


def test_it_gives_the_need_the_room_the_place_and_the_remedy():
    world = World(3)
    world.submit("resident", 2, on=["n0", "n1"])
    world.submit("job", 3)
    world.submit("smaller", 2)
    assert told(world, "job") == (
        "It needs 3 pods with 8 nvidia.com/gpu, and there is room for 1. It is number 2 of 2 in the queue. "
        "It can start when running jobs finish or yield, when nodes are added, or with a higher priority."
    )


def test_places_in_the_queue_are_the_order_in_which_jobs_start():
    world = World(1)
    blocker = world.foreign("n0", 8)
    for number, (gpus, priority, hours) in enumerate(
        [(8, 0, 0), (5, 0, 0), (8, 1, 0), (8, 0, 7), (6, 0, 8), (8, 0, 0.5)]
    ):
        world.submit(f"job-{number}", gpus=gpus, priority=priority, arrival=-hours * HOUR)
    world.run()
    places = {world.explain(gang).position: gang for gang in world.gangs}
    world.release(blocker)
    for place in range(1, 7):
        assert [made.gang for made in world.run()] == [places[place]]
        world.finish(places[place])


def test_it_tells_scattered_gpus_from_a_lack_of_cpu():
    world = World(2)
    for name in world.nodes:
        world.foreign(name, 4, cpu=60)
    world.submit("whole")
    world.submit("hungry", parts=[part(gpus=1, cpu=8)])
    assert "8 GPUs are free, but scattered" in told(world, "whole")
    assert "their nodes lack cpu" in told(world, "hungry") and "aren't Oarlock's" in told(world, "hungry")


def test_it_counts_the_nodes_that_each_rule_turns_down():
    world = World([node("small", 4), node("tainted", model="H100", taints=(Taint("x"),)), node("old", model="V100")])
    world.submit("job", gpu_models=("H100",))
    assert "Of 3 nodes: 1 with less than 8 nvidia.com/gpu; 1 without H100; 1 cordoned" in told(world, "job")


def test_it_names_a_topology_that_no_domain_can_meet():
    world = World([node("a", rack="a"), node("b", rack="b")])
    world.submit("job", 2, required_topology=(RACK,))
    assert "within one rack, and even an empty cluster wouldn't hold that" in told(world, "job")


def test_it_names_the_queue_and_the_amounts():
    world = World(4, [queue("research", 12, borrow=0)])
    for name, pods in {"first": 1, "second": 1, "huge": 2}.items():
        world.submit(name, pods, queue="research")
    world.submit("lost", queue="reserch")
    assert "queue research may use 12 and uses 8" in told(world, "second") and "gives back 4" in told(world, "second")
    assert "It needs 16 nvidia.com/gpu, and queue research may use 12 at most" in told(world, "huge")
    assert (
        told(world, "lost")
        == "There is no queue named reserch. Create that Queue, or name one that it may use: research."
    )


def test_it_says_when_only_leaving_pods_are_in_the_way():
    world = World(1)
    world.submit("low", on=["n0"])
    world.submit("urgent", priority=10)
    assert told(world, "urgent").startswith("Room is held for it, but other pods are still shutting down.")
    assert told(world, "low").startswith("Its earlier pods are still shutting down.")
    assert not world.reasons["urgent"].more_nodes_help
