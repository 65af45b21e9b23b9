"""A gang's constraints, worked out into masks once and then used for every attempt to place it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple

from oarlock.scheduler.model import Gang, Part
from oarlock.scheduler.nodes import ALL, NodeIndex, bits, mask_of
from oarlock.scheduler.resources import Requests, add_to, as_requests, gpus_in, size_of

_MOST_MODEL_MIXES = 64


class Want(NamedTuple):
    """Some pods of one part."""

    part: Part
    pods: int
    requests: Requests
    tiers: tuple[int, ...]
    placed: Sequence[int]
    """The nodes of the part's present members."""


@dataclass(frozen=True, slots=True)
class Need:
    wants: tuple[Want, ...]
    """Largest pods first."""
    options: tuple[tuple[int, ...], ...]
    """For each choice of GPU model, the nodes that each want may use."""
    ranked: bool
    """Whether the user put the options in order."""
    scope: int
    disliked: int
    required: tuple[str, ...]
    preferred: tuple[str, ...]
    """Widest first. Empty for a gang with members, whose tiers already lead to them."""
    total: Requests
    size: float


def need_of(index: NodeIndex, gang: Gang, counts: Mapping[str, int], placed: Mapping[str, Sequence[int]]) -> Need:
    """What it takes to add `counts` pods to each part, beside the members on the `placed` nodes."""
    placed = {part: [node for node in nodes if index.nodes[node]] for part, nodes in placed.items()}
    members = mask_of(node for nodes in placed.values() for node in nodes)
    usable = index.labelled(gang.required_topology) & ~index.named(gang.excluded_nodes)
    if gang.required_topology and (anchors := members & index.labelled(gang.required_topology)):
        usable &= index.domain(next(bits(anchors)), gang.required_topology)
    levels = index.widest_first(gang.preferred_topology)
    near = _nearness(index, (members if levels else 0) | index.named(gang.near_nodes), levels)

    wants, masks = [], []
    total: dict[str, int] = {}
    for part in sorted(gang.parts, key=lambda part: -size_of(part.shape.requests)):
        if pods := counts.get(part.name, 0):
            eligible, liked = index.judge(part.shape.rules)
            tiers = tuple(tier for ring in near for mask in liked if (tier := ring & mask))
            wants.append(Want(part, pods, part.shape.requests, tiers, placed.get(part.name, ())))
            masks.append(eligible & usable)
            add_to(total, part.shape.requests, pods)

    options = tuple(_model_options(index, gang, wants, masks, placed))
    scope = 0
    for option in options:
        for mask in option:
            scope |= mask
    return Need(
        wants=tuple(wants),
        options=options,
        ranked=bool(gang.gpu_models),
        scope=scope,
        disliked=index.named(gang.disliked_nodes),
        required=gang.required_topology,
        preferred=() if members else levels,
        total=as_requests(total),
        size=sum(size_of(want.requests) * want.pods for want in wants),
    )


def _nearness(index: NodeIndex, anchors: int, levels: tuple[str, ...]) -> list[int]:
    """Rings around the anchors: the nodes themselves, their narrowest domains, and so on outwards."""
    if not anchors:
        return [ALL]
    discs = [0, anchors, *(index.around(anchors, levels[:depth]) for depth in range(len(levels), 0, -1)), ALL]
    return [discs[ring + 1] & ~discs[ring] for ring in range(len(discs) - 1)]


def _model_options(
    index: NodeIndex, gang: Gang, wants: list[Want], masks: list[int], placed: Mapping[str, Sequence[int]]
) -> Iterator[tuple[int, ...]]:
    """One model for the whole gang or, only where the parts' own rules leave them none in common, one for each."""
    with_gpus = [part for part in gang.parts if gpus_in(part.shape.requests)]
    if not with_gpus or (not gang.gpu_models and sum(part.most for part in with_gpus) == 1):
        yield tuple(masks)
        return
    choices: dict[str, list[str]] = {}
    for part in with_gpus:
        eligible = index.judge(part.shape.rules)[0]
        nodes = placed.get(part.name)
        models = [index[nodes[0]].gpu_model] if nodes else gang.gpu_models or sorted(index.models)
        choices[part.name] = [model for model in models if index.models.get(model, 0) & eligible]
    shared = [model for model in choices[with_gpus[0].name] if all(model in own for own in choices.values())]
    mixes = [(model,) * len(choices) for model in shared] or islice(product(*choices.values()), _MOST_MODEL_MIXES)
    for mix in mixes:
        limits = {part: index.models[model] for part, model in zip(choices, mix, strict=True)}
        yield tuple(mask & limits.get(want.part.name, ALL) for want, mask in zip(wants, masks, strict=True))
