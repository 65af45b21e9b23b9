"""Random clusters, events, slow exits and restarts. `World` checks every decision; these tests check the rest."""

import dataclasses
import math
import random
from collections import Counter

import pytest

from oarlock.scheduler import Action, Budget, Cause, Reason, Vacate
from oarlock.scheduler.model import Requirement, Rules, Taint, Toleration
from tests.scheduler.world import GPU, HOUR, RACK, World, eligible, node, part, queue

FAST = (Requirement("fast", "Exists"),)
GUARDED = (Requirement("guarded", "Exists"),)


def random_node(rng, name):
    labels = {RACK: f"r{rng.randrange(3)}"} | ({"fast": "yes"} if rng.random() < 0.6 else {})
    taints = (Taint("special"),) if rng.random() < 0.1 else ()
    return node(name, rng.choice([4, 8, 8]), rng.choice("AAB"), taints, cpu=rng.choice([16, 64]), **labels)


def random_part(rng, name, elastic):
    step = rng.choice([1, 1, 2]) if elastic else 1
    pods = step * rng.choice([1, 1, 1, 2, 3])
    rules = Rules(((FAST,),) if rng.random() < 0.2 else (), (), (Toleration("special"),) if rng.random() < 0.3 else ())
    return part(
        pods,
        rng.choice([0, 1, 1, 2, 2, 4, 4, 8]),
        name,
        up_to=pods + rng.randrange(1, 7) if elastic else 0,
        step=step,
        cpu=rng.choice([1, 1, 8]),
        rules=rules,
        labels={"guarded": "yes"} if rng.random() < 0.3 else {},
        apart=("kubernetes.io/hostname",) if rng.random() < 0.1 else (),
    )


def submit_random(world, rng, key, parts=(1, 1, 1, 2), **fixed):
    traits = {
        "priority": rng.choice([0, 0, 0, 1, 2]),
        "queue": rng.choice(["", "a", "a", "b", "b", "c"]),
        "namespace": rng.choice(["default", "default", "other"]),
        "may_preempt": rng.random() < 0.9,
        "preemptible": rng.random() < 0.9,
        "can_yield": rng.random() < 0.6,
        "required_topology": (RACK,) if rng.random() < 0.25 else (),
        "preferred_topology": (RACK,) if rng.random() < 0.25 else (),
        "gpu_models": rng.choice([(), (), (), ("B", "A"), ("A",)]),
        "disliked_nodes": frozenset({"n0"} if rng.random() < 0.1 else ()),
        "excluded_nodes": frozenset({"n1"} if rng.random() < 0.1 else ()),
    }
    made = [random_part(rng, f"p{n}", n == 0 and rng.random() < 0.3) for n in range(rng.choice(parts))]
    world.submit(key, parts=made, **traits | fixed)


def random_queue(rng, name):
    namespaces = rng.choice([None, None, None, frozenset({"default"})])
    return queue(
        name, rng.choice([0, 8, 16]), rng.choice([None, None, 0, 8]), weight=rng.choice([1, 3]), namespaces=namespaces
    )


def random_world(rng):
    queues = [random_queue(rng, name) for name in "abc"] if rng.random() < 0.5 else []
    return World([random_node(rng, f"n{n}") for n in range(rng.randrange(3, 9))], queues)


def disturb(world, rng, step):
    roll, members = rng.random(), [key for gang in world.gangs for key in world.members(gang)]
    if roll < 0.42:
        submit_random(world, rng, f"g{step}")
    elif roll < 0.54 and world.gangs:
        world.finish(rng.choice(sorted(world.running() or world.gangs)), slowly=rng.random() < 0.5)
    elif roll < 0.58 and members:
        rng.choice([world.terminate, world.release])(rng.choice(members))
    elif roll < 0.62:
        world.foreign(rng.choice(sorted(world.nodes)), rng.choice([0, 1, 2]))
    elif roll < 0.65:
        world.release(*[key for key, pod in world.pods.items() if not pod.gang][:1])
    elif roll < 0.68:
        world.put_node(random_node(rng, f"new{step}"))
    elif roll < 0.70 and len(world.nodes) > 2:
        world.remove_node(name := rng.choice(sorted(world.nodes)))
        world.release(*[key for key, pod in world.pods.items() if pod.node == name and rng.random() < 0.7])
    elif roll < 0.73:
        target = world.nodes[rng.choice(sorted(world.nodes))]
        world.put_node(dataclasses.replace(target, taints=() if target.taints else (Taint("cordon"),)))
    elif roll < 0.76 and world.queues:
        name = rng.choice("abc")
        world.remove_queue(name) if name in world.queues and rng.random() < 0.2 else world.put_queue(
            random_queue(rng, name)
        )
    elif roll < 0.79:
        world.put_budget(Budget("default/guarded", "default", GUARDED, rng.randrange(4)))
    elif roll < 0.82 and world.gangs:
        gang = world.gangs[rng.choice(sorted(world.gangs))]
        world.put_gang(dataclasses.replace(gang, priority=rng.randrange(3), can_yield=rng.random() < 0.5))
    elif roll < 0.86:
        world.restart()
    else:
        world.release(*[key for key in world.leaving() if rng.random() < 0.7])


def churn(world, rng, steps):
    for step in range(steps):
        disturb(world, rng, step)
        if rng.random() < 0.8:
            world.wait(rng.choice([0, 5, 40, 400, 400, HOUR]), exits=rng.random() < 0.4)
            yield


def short(world, gang):
    return any(len(world.members(gang, part.name)) < part.count for part in world.gangs[gang].parts)


def fits(world, gang, ignoring):
    """Whether a gang of one part fits, counted node by node, if these pods weren't there."""
    (only,), room = gang.parts, {}
    for name, target in world.nodes.items():
        with_gpus = GPU in dict(only.shape.requests)
        wrong_model = with_gpus and gang.gpu_models and target.gpu_model not in gang.gpu_models
        if eligible(only.shape, target) and name not in gang.excluded_nodes and not wrong_model:
            free = world.free(name, ignoring)
            slots = max(min(free[resource] // amount for resource, amount in only.shape.requests), 0)
            domain = (with_gpus and target.gpu_model, *(target.labels[key] for key in gang.required_topology))
            room[domain] = room.get(domain, 0) + min(slots, 1 if only.shape.apart else math.inf)
    return max(room.values(), default=0) >= only.count


@pytest.mark.parametrize("seed", range(25))
def test_every_waiting_gang_has_a_reason_and_every_feasible_one_runs_in_the_end(seed):
    rng = random.Random(seed)
    world = random_world(rng)
    for _ in churn(world, rng, 70):
        for key in world.gangs:
            assert (world.snapshot.reason(key) is not None) == short(world, key)
            if short(world, key):
                assert world.reasons[key] is world.snapshot.reason(key) and world.explain(key).message

    world.release(*[key for key, pod in world.pods.items() if not pod.gang])
    world.wait(2 * world.policy.repair_timeout)
    while whole := [key for key in sorted(world.running()) if not short(world, key)]:
        world.finish(whole[0])
        world.wait(world.policy.repair_timeout + 1)
    assert not world.pods
    for key, gang in world.gangs.items():
        assert world.reasons[key] not in (Reason.NO_ROOM, Reason.PODS_LEAVING)
        if world.reasons[key] is Reason.NO_SUITABLE_NODES and len(gang.parts) == 1:
            assert not fits(world, gang, ())

    for key in list(world.gangs):
        world.finish(key)
    world.run()
    assert world.wake_at is None and not world.snapshot.gangs
    assert all(world.snapshot.allocated(name) == {} for name in world.queues)
    ledger = world.snapshot.ledger
    for view in (ledger.free, ledger.soon, ledger.eventually):
        assert [+Counter(free) for free in view.free] == [+Counter(free) for free in ledger.empty.free]


@pytest.mark.parametrize("seed", range(25))
def test_a_restart_finds_nothing_that_the_running_scheduler_missed(seed):
    """The running one looks only at what changed, and a new one looks at everything."""
    rng = random.Random(1000 + seed)
    world = random_world(rng)
    world.policy = dataclasses.replace(world.policy, reserve_after=math.inf, resize_cooldown=0)
    world.restart()
    for step in range(50):
        disturb(world, rng, step)
        world.wait(rng.choice([0, 40, 400, HOUR]))
        if step % 5 == 4 and not world.wait(world.policy.min_run_time + 2):
            world.restart()
            # Moves are looked for only when the waiting gang's own nodes change, and shares drift between retries.
            made, drifting = world.run(), (Cause.DEFRAGMENT, Cause.FAIR_SHARE)
            assert [each for each in made if not isinstance(each, Vacate) or each.cause not in drifting] == []


@pytest.mark.parametrize("seed", range(100))
def test_preemption_happens_exactly_when_it_helps_and_no_victim_is_needless(seed):
    rng = random.Random(2000 + seed)
    world = World([random_node(rng, f"n{n}") for n in range(rng.randrange(2, 7))])
    for number in range(25):
        submit_random(world, rng, f"g{number}", may_preempt=False, can_yield=False)
    world.run()
    for key in set(world.gangs) - world.running():
        world.finish(key)
    world.wait(HOUR)
    submit_random(
        world, rng, "urgent", parts=[1], priority=3, may_preempt=True, preferred_topology=(), disliked_nodes=frozenset()
    )
    urgent = world.gangs["urgent"]
    takeable = [key for gang in world.gangs.values() if gang.preemptible for key in world.members(gang.key)]
    surely, at_once = fits(world, urgent, takeable), fits(world, urgent, ())

    victims = [made for made in world.run() if isinstance(made, Vacate) and made.beneficiary == "urgent"]

    assert not (at_once and victims)
    for spared in victims:
        others = [key for made in victims if made is not spared for key in made.pods]
        assert not fits(world, urgent, others) or urgent.gpu_models or world.gangs[spared.gang].parts[0].multiple_of > 1
    world.settle()
    assert ("urgent" in world.running()) == bool(at_once or victims) >= surely
    assert all(action is not Action.PAUSE for _, action in world.vacated())
