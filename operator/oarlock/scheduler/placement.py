"""Choosing nodes for a need, given what is free. Nothing here changes the snapshot."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, permutations

from oarlock.scheduler.capacity import Capacity
from oarlock.scheduler.decisions import Seat
from oarlock.scheduler.model import Gang, Part
from oarlock.scheduler.need import Need, Want
from oarlock.scheduler.nodes import ALL, NodeIndex, bits, mask_of

Picks = list[tuple[Part, int]]
"""A node for each pod."""

_DOMAINS_COMPARED = 16
_PART_ORDERS = 6
_WELL_KNOWN_LEVELS = ("topology.kubernetes.io/region", "topology.kubernetes.io/zone")


def place(index: NodeIndex, capacity: Capacity, need: Need, allowed: int = ALL) -> Picks | None:
    """Nodes for every pod of the need, or None."""
    if not capacity.fitting(need.wants[0].requests) & need.scope & allowed:
        return None
    options: Sequence[tuple[int, ...]] = need.options
    if len(options) > 1 and not need.ranked:
        options = sorted(options, key=lambda masks: _first_choice(capacity, need.wants[0], masks[0] & allowed))
    for usable in (allowed & ~need.disliked, allowed) if need.disliked else (allowed,):
        for masks in options:
            if picks := _place_close(index, capacity, need, masks, usable):
                return picks
    return None


def pick(
    index: NodeIndex, capacity: Capacity, want: Want, pods: int, mask: int, beside: Sequence[int] = ()
) -> list[int]:
    """Nodes for as many of these pods as fit, by best fit. `beside` are nodes already picked for the same part."""
    mask &= capacity.fitting(want.requests)
    if want.part.shape.apart or want.part.shape.spread:
        return list(islice(_pick_apart(index, capacity, want, mask, [*want.placed, *beside]), pods))
    nodes: list[int] = []
    for group in capacity.best_fit(mask, want.tiers):
        for node in bits(group):
            nodes += [node] * min(pods - len(nodes), capacity.slots(node, want.requests))
            if len(nodes) == pods:
                return nodes
    return nodes


def crowded(index: NodeIndex, part: Part, nodes: Sequence[int]) -> int:
    """The nodes that this part can't use, once it has pods on these."""
    mask = 0
    for key in part.shape.apart:
        for node in nodes:
            mask |= index.domain(node, (key,)) & index.labelled((key,)) | 1 << node
    return mask


def still_fit(capacity: Capacity, picks: Picks) -> bool:
    """Whether picks that are already taken from the capacity overdraw none of it."""
    return all(capacity.slots(node, part.shape.requests) >= 0 for part, node in picks)


def in_rank_order(index: NodeIndex, gang: Gang, seats: list[Seat]) -> tuple[Seat, ...]:
    """Neighbours in rank are neighbours in the network, so that a ring crosses each boundary as seldom as it can."""
    if len(seats) == 1:
        return (seats[0],)
    levels = index.widest_first((*_WELL_KNOWN_LEVELS, *gang.required_topology, *gang.preferred_topology))
    parts = [part.name for part in gang.parts]

    def position(seat: Seat) -> tuple[int, list[str], str]:
        labels = index[index.numbers[seat.node]].labels
        return parts.index(seat.part), [labels.get(level, "") for level in levels], seat.node

    return tuple(sorted(seats, key=position))


def _place_close(index: NodeIndex, capacity: Capacity, need: Need, masks: tuple[int, ...], usable: int) -> Picks | None:
    """In one domain of the narrowest preferred level that has room, and always in one of the required level."""
    loosest = _place_in_domain(index, capacity, need, masks, usable, 0)
    if loosest:
        for depth in range(len(need.preferred), 0, -1):
            labelled = usable & index.labelled(need.preferred[:depth])
            if picks := _place_in_domain(index, capacity, need, masks, labelled, depth):
                return picks
    return loosest


def _place_in_domain(
    index: NodeIndex, capacity: Capacity, need: Need, masks: tuple[int, ...], usable: int, depth: int
) -> Picks | None:
    """In the fullest domain that holds the gang, with room to grow if it is elastic."""
    keys, below = need.required + need.preferred[:depth], need.preferred[depth:]
    if not keys:
        return _fill(index, capacity, need, masks, usable, below)
    lead = need.wants[0]
    fitting = capacity.fitting(lead.requests) & masks[0] & usable
    wished = lead.pods if lead.placed else lead.part.most
    best, best_score, compared = None, (0, 0, 0), 0
    for domain in index.domains(capacity.best_fit(fitting, lead.tiers), keys):
        room = _room(capacity, lead, fitting & domain, wished)
        if room < lead.pods:
            continue
        score = (_first_choice(capacity, lead, fitting & domain)[0], wished - room, (fitting & domain).bit_count())
        if (best is None or score < best_score) and (
            picks := _fill(index, capacity, need, masks, usable & domain, below)
        ):
            best, best_score = picks, score
        compared += best is not None and room == wished
        if compared == _DOMAINS_COMPARED:
            break
    return best


def _room(capacity: Capacity, want: Want, fitting: int, enough: int) -> int:
    if fitting.bit_count() >= enough:
        return enough
    return min(enough, sum(capacity.slots(node, want.requests) for node in bits(fitting)))


def _fill(
    index: NodeIndex, capacity: Capacity, need: Need, masks: tuple[int, ...], usable: int, levels: tuple[str, ...]
) -> Picks | None:
    """Part after part. One part may take what only another can use, so a few orders are tried."""
    if len(need.wants) == 1:
        want = need.wants[0]
        nodes = _pick_together(index, capacity, want, masks[0] & usable, levels)
        return [(want.part, node) for node in nodes] if len(nodes) == want.pods else None
    for order in islice(permutations(zip(need.wants, masks, strict=True)), _PART_ORDERS):
        picks: Picks = []
        for want, mask in order:
            nodes = _pick_together(index, capacity, want, mask & usable, levels)
            if len(nodes) < want.pods:
                break
            for node in nodes:
                capacity.adjust(node, want.requests, -1)
                picks.append((want.part, node))
        for part, node in picks:
            capacity.adjust(node, part.shape.requests, 1)
        if len(picks) == sum(want.pods for want in need.wants):
            return picks
        if not picks:
            break
    return None


def _pick_together(index: NodeIndex, capacity: Capacity, want: Want, mask: int, levels: tuple[str, ...]) -> list[int]:
    """Pods that one domain can't hold go to as few as possible: the roomiest first, level by level."""
    nodes = pick(index, capacity, want, want.pods, mask)
    if not levels or len(nodes) < want.pods or not mask_of(nodes) & ~index.domain(nodes[0], levels):
        return nodes
    tiers = tuple(_roomiest_first(index, mask & capacity.fitting(want.requests), levels, want.pods))
    return pick(index, capacity, want._replace(tiers=tiers), want.pods, mask)


def _roomiest_first(index: NodeIndex, fitting: int, levels: tuple[str, ...], enough: int) -> Iterator[int]:
    if not levels:
        yield fitting
        return
    domains = []
    for domain in index.domains((fitting,), levels[:1]):
        domains.append(domain & fitting)
        if domains[-1].bit_count() >= enough:
            domains = domains[-1:]
            break
    for domain in sorted(domains, key=int.bit_count, reverse=True):
        yield from _roomiest_first(index, domain, levels[1:], enough)


def _pick_apart(index: NodeIndex, capacity: Capacity, want: Want, mask: int, chosen: list[int]) -> Iterator[int]:
    """One pod at a time, each in a domain that has the fewest so far."""
    spread = want.part.shape.spread
    mask &= index.labelled(spread) & ~crowded(index, want.part, chosen)
    by_domain = {key: Counter(index.domain(node, (key,)) for node in chosen) for key in spread}
    picked: Counter[int] = Counter()
    while mask:
        fewest = mask
        for counts in by_domain.values():
            least = min((pods for domain, pods in counts.items() if domain & fewest), default=0)
            fewest = fewest & ~sum(counts) or fewest & sum(domain for domain in counts if counts[domain] == least)
        node = next(bits(next(capacity.best_fit(fewest, want.tiers))))
        yield node
        picked[node] += 1
        for key, counts in by_domain.items():
            counts[index.domain(node, (key,))] += 1
        mask &= ~crowded(index, want.part, (node,))
        if picked[node] == capacity.slots(node, want.requests):
            mask &= ~(1 << node)


def _first_choice(capacity: Capacity, want: Want, mask: int) -> tuple[int, int]:
    """How good the best node of the mask is: its tier, then the GPUs that are free on it. Less is better."""
    mask &= capacity.fitting(want.requests)
    for rank, tier in enumerate(want.tiers):
        for group in capacity.best_fit(mask, (tier,)):
            return rank, capacity.free_gpus(group & -group)
    return len(want.tiers), 0
