"""Nodes as bits, so that a set of nodes is one integer and a filter over all of them is a few ANDs."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from oarlock.scheduler.model import Node, Requirement, Rules, Taint, Term

ALL = -1
"""The mask with every bit set."""
_CACHED_RULES = 4096
_Key = TypeVar("_Key")


def bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def mask_of(nodes: Iterable[int]) -> int:
    mask = 0
    for node in nodes:
        mask |= 1 << node
    return mask


def toggle(masks: dict[_Key, int], key: _Key, bit: int) -> None:
    if mask := masks.get(key, 0) ^ bit:
        masks[key] = mask
    else:
        del masks[key]


class NodeIndex:
    """Numbers the nodes and answers which of them meet a rule. A name has a number as soon as a pod mentions it."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.nodes: list[Node | None] = []
        self.present = 0
        self.models: dict[str, int] = {}
        self.version = 0
        self._spare: list[int] = []
        self._labels: dict[str, dict[str, int]] = {}
        self._labelled: dict[str, int] = {}
        self._taints: dict[Taint, int] = {}
        self._judged: dict[Rules, tuple[int, tuple[int, ...]]] = {}

    def add_name(self, name: str) -> int:
        if not self._spare:
            self._spare.append(len(self.nodes))
            self.nodes.append(None)
        number = self.numbers[name] = self._spare.pop()
        return number

    def drop_name(self, name: str) -> None:
        self._spare.append(self.numbers.pop(name))

    def replace(self, number: int, node: Node | None) -> None:
        bit = 1 << number
        for version in (self.nodes[number], node):
            if version is None:
                continue
            self.present ^= bit
            toggle(self.models, version.gpu_model, bit)
            for taint in set(version.taints):
                toggle(self._taints, taint, bit)
            for key, value in version.labels.items():
                toggle(self._labelled, key, bit)
                toggle(self._labels.setdefault(key, {}), value, bit)
                if not self._labels[key]:
                    del self._labels[key]
        self.nodes[number] = node
        self._judged.clear()
        self.version += 1

    def __getitem__(self, number: int) -> Node:
        node = self.nodes[number]
        assert node is not None
        return node

    def named(self, names: Iterable[str]) -> int:
        return mask_of(self.numbers[name] for name in names if name in self.numbers) & self.present

    def judge(self, rules: Rules) -> tuple[int, tuple[int, ...]]:
        """The nodes that a pod may use, and the same split into tiers, best liked first."""
        if (known := self._judged.get(rules)) is None:
            if len(self._judged) >= _CACHED_RULES:
                self._judged.clear()
            eligible = self.selected(rules) & ~self.tainted(rules, "NoSchedule", "NoExecute")
            known = self._judged[rules] = eligible, self._tiers(rules, eligible)
        return known

    def selected(self, rules: Rules) -> int:
        mask = self.present
        for terms in rules.required:
            either = 0
            for term in terms:
                either |= self._meeting_all(term)
            mask &= either
        return mask

    def tainted(self, rules: Rules, *effects: str) -> int:
        mask = 0
        for taint, nodes in self._taints.items():
            if taint.effect in effects and not any(toleration.tolerates(taint) for toleration in rules.tolerations):
                mask |= nodes
        return mask

    def labelled(self, keys: Iterable[str]) -> int:
        mask = self.present
        for key in keys:
            mask &= self._labelled.get(key, 0)
        return mask

    def domain(self, number: int, keys: Iterable[str]) -> int:
        """The nodes that agree with this one on all these labels. Those that lack a label agree with each other."""
        mask, labels = self.present, self[number].labels
        for key in keys:
            mask &= self._labels[key][labels[key]] if key in labels else ~self._labelled.get(key, 0)
        return mask

    def domains(self, groups: Iterable[int], keys: tuple[str, ...]) -> Iterator[int]:
        """Each domain that has a node in one of the groups, once, in the order of the groups."""
        unseen = self.present
        for group in groups:
            while left := group & unseen:
                domain = self.domain(next(bits(left)), keys)
                unseen &= ~domain
                yield domain

    def around(self, mask: int, keys: tuple[str, ...]) -> int:
        """These nodes, and all that share a domain with one of them."""
        if mask & self.present == self.present:
            return self.present
        return sum(self.domains((mask,), keys))

    def widest_first(self, keys: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted((key for key in keys if key in self._labels), key=lambda key: len(self._labels[key])))

    def _tiers(self, rules: Rules, eligible: int) -> tuple[int, ...]:
        by_score = {0: eligible}
        for weight, term in rules.preferred:
            liked, before, by_score = self._meeting_all(term), by_score, {}
            for score, mask in before.items():
                for gain, nodes in ((weight, mask & liked), (0, mask & ~liked)):
                    by_score[score + gain] = by_score.get(score + gain, 0) | nodes
        shunned = self.tainted(rules, "PreferNoSchedule")
        ranked = [by_score[score] for score in sorted(by_score, reverse=True)]
        return tuple(tier for half in (~shunned, shunned) for mask in ranked if (tier := mask & half))

    def _meeting_all(self, term: Term) -> int:
        mask = self.present if term else 0  # Kubernetes: an empty node selector term matches nothing.
        for requirement in term:
            mask &= self._meeting(requirement)
        return mask

    def _meeting(self, requirement: Requirement) -> int:
        values = self._labels.get(requirement.key, {})
        if requirement.operator in ("In", "NotIn"):
            listed = set(requirement.values)
            mask = self.named(listed) if requirement.on_field else sum(values.get(value, 0) for value in listed)
            return mask if requirement.operator == "In" else ~mask
        if requirement.operator in ("Exists", "DoesNotExist"):
            mask = self._labelled.get(requirement.key, 0)
            return mask if requirement.operator == "Exists" else ~mask
        return sum(nodes for value, nodes in values.items() if requirement.accepts(value))
