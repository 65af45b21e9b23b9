import dataclasses

import pytest

from oarlock.scheduler import Action, Cause, Gang, Purpose, Reason
from oarlock.scheduler.model import Requirement, Rules, Taint
from tests.scheduler.world import HOUR, RACK, ZONE, World, node, part


def racks(**sizes):
    """Racks a and b are in the east, the others in the west. Nodes of different racks alternate."""
    named = [(number, rack) for rack, size in sizes.items() for number in range(size)]
    return [node(f"{rack}{n}", rack=rack, zone="east" if rack in "ab" else "west") for n, rack in sorted(named)]


def racks_of(world, gang):
    return "".join(name[0] for name in world.where(gang))


def test_small_jobs_fill_used_nodes_and_keep_whole_nodes_free():
    world = World(4)
    world.foreign("n2", 3)
    world.foreign("n3", 6)
    for name, gpus in {"two": 2, "four": 4, "one": 1}.items():
        world.submit(name, gpus=gpus)
        world.run()
    assert [world.where(name) for name in ("two", "four", "one")] == [["n3"], ["n2"], ["n2"]]


def test_a_pod_without_gpus_stays_off_gpu_nodes_if_it_can():
    world = World([node("gpu"), node("plain", gpus=0)])
    world.submit("job", gpus=0)
    world.run()
    assert world.where("job") == ["plain"]


def test_every_resource_must_fit_not_just_gpus():
    world = World(2)
    world.foreign("n0", 1, cpu=60)
    world.submit("job", parts=[part(gpus=1, cpu=8)])
    world.run()
    assert world.where("job") == ["n1"]


def test_a_required_level_takes_the_smallest_domain_that_fits_or_waits():
    world = World(racks(a=4, b=2, c=3))
    for name, pods in {"three": 3, "five": 5}.items():
        world.submit(name, pods, required_topology=(RACK,))
    world.run()
    assert racks_of(world, "three") == "ccc" and world.reasons["five"] is Reason.NO_SUITABLE_NODES


def test_racks_of_the_same_name_in_two_zones_are_two_domains():
    world = World([node("east", rack="1", zone="east"), node("west", rack="1", zone="west"), node("bare")])
    world.submit("job", 2, required_topology=(ZONE, RACK))
    assert world.run() == []


@pytest.mark.parametrize("levels", [(ZONE, RACK), (RACK, ZONE)])
@pytest.mark.parametrize(("pods", "expected"), [(2, "bb"), (3, "aaa"), (5, "aaabb"), (6, "ccccdd"), (9, "aaccccddd")])
def test_preferred_levels_widen_only_as_far_as_needed_and_ranks_follow_locality(levels, pods, expected):
    world = World(racks(a=3, b=2, c=4, d=3))
    world.submit("job", pods, preferred_topology=levels)
    world.run()
    assert racks_of(world, "job") in (expected, expected.replace("aaa", "ddd"))


def test_a_gang_takes_the_first_listed_model_that_holds_all_of_it():
    world = World(
        [node("h0", model="H100"), node("l0", model="L4"), node("a0", model="A100"), node("a1", model="A100")]
    )
    world.submit("pair", 2, gpu_models=("H100", "A100"))
    world.run()
    assert world.where("pair") == ["a0", "a1"]
    world.finish("pair")
    world.submit("single", gpu_models=("H100", "A100"))
    world.submit("mixed", 3)
    world.run()
    assert world.where("single") == ["h0"] and world.reasons["mixed"] is Reason.NO_SUITABLE_NODES


def test_parts_start_together_or_not_at_all():
    world = World(2)
    blocker = world.foreign("n1", 4)
    world.submit("serving", parts=[part(1, 8, "prefill"), part(2, 4, "decode")])
    assert world.run() == []
    world.release(blocker)
    (start,) = world.run()
    assert [seat.part for seat in start.seats] == ["prefill", "decode", "decode"]


def test_parts_may_use_different_models_only_if_their_own_rules_say_so():
    def on(name):
        return Rules((((Requirement("kind", "In", (name,)),),),))

    world = World([node("h", model="H100", kind="h"), node("a", model="A100", kind="a")])
    world.submit("free", parts=[part(name="prefill"), part(name="decode")])
    world.submit("told", parts=[part(name="prefill", rules=on("h")), part(name="decode", rules=on("a"))])
    world.run()
    assert world.running() == {"told"}


def test_a_part_does_not_take_the_only_node_that_another_part_can_use():
    world = World([node("special", special="yes"), node("plain")])
    picky = part(1, 4, "picky", rules=Rules((((Requirement("special", "Exists"),),),)))
    world.submit("job", parts=[part(1, 8, "easy"), picky])
    world.run()
    assert world.where("job") == ["plain", "special"]


def test_wishes_decide_between_nodes_but_never_keep_a_gang_waiting():
    likes = Rules(preferred=((1, (Requirement("good", "Exists"),)), (5, (Requirement("best", "Exists"),))))
    shunned = node("shunned", taints=(Taint("spot", effect="PreferNoSchedule"),), best="")
    world = World([node("failing", best=""), shunned, node("plain"), node("good", good=""), node("best", best="")])
    for number in range(5):
        world.submit(f"job-{number}", parts=[part(rules=likes)], disliked_nodes=frozenset({"failing"}))
    assert [made.seats[0].node for made in world.run()] == ["best", "good", "plain", "shunned", "failing"]


def test_a_hint_draws_a_gang_to_a_node_and_then_to_its_rack():
    world = World(racks(a=2, b=2))
    for name in ("first", "second"):
        world.submit(name, near_nodes=frozenset({"b1"}), preferred_topology=(RACK,))
    assert [made.seats[0].node for made in world.run()] == ["b1", "b0"]


def test_pods_that_must_be_apart_or_spread_are_not_packed():
    world = World(racks(a=2, c=2))
    world.submit("apart", parts=[part(4, 1, apart=("kubernetes.io/hostname",))])
    world.submit("spread", parts=[part(4, 1, spread=(ZONE,))])
    world.submit("too-many", parts=[part(3, 1, apart=(ZONE,))])
    world.run()
    assert len(set(world.where("apart"))) == 4 and racks_of(world, "spread") == "aacc"
    assert world.running() == {"apart", "spread"}


def test_a_pod_seen_before_its_node_counts_on_it():
    world = World()
    world.foreign("late", 1)
    world.submit("job")
    world.put_node(node("late"))
    assert world.run() == []


def test_a_new_or_uncordoned_node_starts_a_waiting_gang():
    world = World([node("n0", taints=(Taint("node.kubernetes.io/unschedulable"),))])
    world.submit("job", 2)
    world.put_node(node("n1"))
    assert world.run() == [] and world.reasons["job"].more_nodes_help
    world.put_node(node("n0"))
    world.run()
    assert world.running() == {"job"}


def test_a_lost_member_is_replaced_first_and_in_the_same_rack():
    world = World(racks(a=1, b=3))
    world.submit("job", 2, on=["b0", "b1"], required_topology=(RACK,))
    world.run()
    world.remove_node("b1")
    world.terminate(world.members("job")[1], grace=0)
    world.submit("urgent", priority=10, near_nodes=frozenset({"b2"}))
    repair, _ = world.run()
    assert repair.purpose is Purpose.REPAIR and world.where("job") == ["b0", "b2"]


def test_a_gang_that_cannot_be_repaired_gives_up_its_gpus_and_starts_elsewhere():
    world = World([node("h0", model="H100"), node("a0", model="A100"), node("a1", model="A100")])
    world.submit("job", 2, on=["h0"])
    assert world.wait(world.policy.repair_timeout - 1) == []
    stop, _ = world.wait(2)
    assert (stop.action, stop.cause) == (Action.EVICT, Cause.BELOW_MINIMUM) and world.where("job") == ["a0", "a1"]


def test_a_rolled_back_start_goes_to_another_node():
    world = World(2)
    world.submit("job")
    world.run()
    world.release(*world.members("job"))
    world.put_gang(dataclasses.replace(world.gangs["job"], excluded_nodes=frozenset({"n0"})))
    world.run()
    assert world.where("job") == ["n1"]


def test_an_idle_cluster_needs_no_cycle_and_a_restart_changes_nothing():
    world = World(2)
    world.submit("job", can_yield=True)
    world.submit("elastic", gpus=1, up_to=4)
    world.wait(HOUR)
    world.restart()
    assert world.run() == [] and world.wake_at is None


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: part(3, step=2), "not a positive multiple of 2"),
        (lambda: part(0), "not a positive multiple"),
        (lambda: part(4, up_to=2), "below the minimum"),
        (lambda: Gang("job", (part(), part())), "a different name for each"),
        (lambda: Gang("job", (part(up_to=2), part(name="other", up_to=2))), "more than one elastic part"),
    ],
)
def test_a_gang_that_makes_no_sense_is_refused(build, complaint):
    with pytest.raises(ValueError, match=complaint):
        build()
