"""Where to look for victims: which GPU model, which topology domain, which nodes.

A search that succeeds stops after a sample of the cheapest nodes. One that fails leaves its survey behind, so that
the next costs only as much as the nodes that changed.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from oarlock.scheduler.capacity import slots_in
from oarlock.scheduler.decisions import Cause
from oarlock.scheduler.need import Want
from oarlock.scheduler.nodes import bits, mask_of
from oarlock.scheduler.planner import Plan, Planner, freed_by
from oarlock.scheduler.resources import gpus_in
from oarlock.scheduler.rights import Claim, movable, takeable
from oarlock.scheduler.snapshot import Snapshot
from oarlock.scheduler.trial import Trial
from oarlock.scheduler.victims import Group, Harm, Survey

_SPARE_NODES = 16
"""How many more nodes than it needs a search compares."""
_DOMAINS_COMPARED = 4
_DOMAINS_DEFRAGMENTED = 8


def find_plan(snapshot: Snapshot, claim: Claim, survey: Survey, allowed: int, unreserved: int) -> Plan | None:
    """Shrinking alone if that is enough, else moving if that is, else pausing and evicting."""
    if not claim.state.gang.may_preempt:
        return None
    causes = takeable(snapshot, claim)
    plan = _take(Trial(snapshot, claim, causes), survey, allowed) if causes else None
    if claim.growing or (plan and plan.cost[0][0] <= Harm.SHRINK):
        return plan
    return _defragment(snapshot, claim, causes, allowed, unreserved) or plan


def find_later_plan(snapshot: Snapshot, claim: Claim, survey: Survey, allowed: int) -> Plan | None:
    """A plan that only the minimum run time of some of its victims stands in the way of."""
    causes = takeable(snapshot, claim, later=True)
    if not any(group.standing.young for group in causes):
        return None
    return _take(Trial(snapshot, claim, causes), survey, allowed)


def _take(trial: Trial, survey: Survey, allowed: int) -> Plan | None:
    need, account = trial.claim.need, trial.claim.state.account
    over_quota = account.headroom(need.total, account.staying) < 1
    if over_quota and all(group.standing.account is not account for group in trial.causes):
        return None
    for group in survey.groups.symmetric_difference(trial.causes):
        survey.known &= ~group.mask
    survey.groups = frozenset(trial.causes)
    for usable in (allowed & ~need.disliked, allowed) if need.disliked else (allowed,):
        plans = (_take_close(trial, survey, [mask & usable for mask in option]) for option in need.options)
        found = list(islice(filter(None, plans), 1 if need.ranked else None))
        if found:
            return min(found, key=lambda plan: plan.cost)
    return None


def _take_close(trial: Trial, survey: Survey, masks: list[int]) -> Plan | None:
    """Preferred topology is worth more victims, but not a worse kind of harm."""
    need = trial.claim.need
    loosest = _take_in_domain(trial, survey, masks, need.required)
    if loosest:
        for depth in range(len(need.preferred), 0, -1):
            plan = _take_in_domain(trial, survey, masks, need.required + need.preferred[:depth])
            if plan and plan.cost[0] <= loosest.cost[0]:
                return plan
    return loosest


def _take_in_domain(trial: Trial, survey: Survey, masks: list[int], keys: tuple[str, ...]) -> Plan | None:
    if not keys:
        return _take_among(trial, survey, masks)
    ledger = trial.snapshot.ledger
    usable = _union(masks) & ledger.index.labelled(keys)
    groups = [group.mask for group in trial.causes] + [ledger.soon.fitting(trial.claim.need.wants[0].requests)]
    domains = ledger.index.domains((group & usable for group in groups), keys)
    plans = (_take_among(trial, survey, [mask & domain for mask in masks]) for domain in domains)
    return min(islice(filter(None, plans), _DOMAINS_COMPARED), key=lambda plan: plan.cost, default=None)


def _take_among(trial: Trial, survey: Survey, masks: list[int]) -> Plan | None:
    """Limits that span nodes, as a budget does, can spoil a sample that looked enough. Then it takes a larger one."""
    spare, tried = _SPARE_NODES, None
    while True:
        candidates = 0
        for want, mask in zip(trial.claim.need.wants, masks, strict=True):
            sample = _sample(trial, survey, want, mask, want.pods + spare)
            if not _could_hold(trial, survey, want, sample, mask):
                return None
            candidates |= sample
        if candidates == tried:
            return None
        trial.claim.plans_tried += 1
        if plan := Planner(trial, masks).plan(candidates):
            return plan
        spare, tried = spare * 8, candidates


def _sample(trial: Trial, survey: Survey, want: Want, mask: int, size: int) -> int:
    """Up to `size` nodes on which victims could make room for a pod, from the cheapest groups."""
    sample, name = 0, want.part.name
    for group in trial.causes:
        nodes = group.mask & mask & ~sample
        if not nodes:
            continue
        if nodes & ~survey.known or nodes.bit_count() > size:
            for node in bits(nodes & (survey.useful.get(name, 0) | ~survey.known)):
                if not survey.known >> node & 1:
                    _survey(trial, survey, node)
                sample |= survey.useful[name] & 1 << node
                if sample.bit_count() >= size:
                    break
        else:
            sample |= nodes & survey.useful[name]
        if sample.bit_count() >= size:
            break
    return sample


def _survey(trial: Trial, survey: Survey, node: int) -> None:
    free, bit = freed_by(trial.snapshot.ledger.soon.free[node], trial.offers_on(node)), 1 << node
    survey.known |= bit
    for want in trial.claim.need.wants:
        name, slots = want.part.name, slots_in(free, want.requests)
        if slots > 0:
            survey.slots[name, node] = slots
        survey.useful[name] = survey.useful.get(name, 0) & ~bit | (bit if slots > 0 else 0)


def _could_hold(trial: Trial, survey: Survey, want: Want, sample: int, mask: int) -> bool:
    soon = trial.snapshot.ledger.soon
    free = soon.fitting(want.requests) & mask & ~sample
    if (sample | free).bit_count() >= want.pods:
        return True
    slots = sum(survey.slots[want.part.name, node] for node in bits(sample))
    return slots + sum(soon.slots(node, want.requests) for node in bits(free)) >= want.pods


def _defragment(
    snapshot: Snapshot, claim: Claim, causes: dict[Group, Cause], allowed: int, unreserved: int
) -> Plan | None:
    """Only where enough GPUs are free and merely scattered, and only on the emptiest nodes."""
    need, ledger, account = claim.need, snapshot.ledger, claim.state.account
    gpus = gpus_in(need.total)
    if not 0 < gpus <= ledger.soon.free_gpus(ledger.index.present) or account.headroom(need.total, account.staying) < 1:
        return None
    shrinkable = {group: cause for group, cause in causes.items() if group.standing.harm is Harm.SHRINK}
    trial = Trial(snapshot, claim, shrinkable | movable(snapshot, claim), unreserved)
    occupied = _union([group.mask for group in trial.causes])
    if not occupied & allowed & need.scope:
        return None
    size = sum(want.pods for want in need.wants) + _SPARE_NODES // 2
    for option in need.options:
        groups = [group & occupied & allowed & _union(option) for group in ledger.soon.emptiest()]
        for domain in islice(ledger.index.domains(groups, need.required), _DOMAINS_DEFRAGMENTED):
            candidates = mask_of(islice(_nodes_in(groups, domain), size))
            if plan := Planner(trial, [mask & allowed & domain for mask in option]).plan(candidates):
                return plan
    return None


def _nodes_in(groups: list[int], domain: int) -> Iterator[int]:
    for group in groups:
        yield from bits(group & domain)


def _union(masks: Sequence[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union
