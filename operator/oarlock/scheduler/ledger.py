"""Every pod's claim on its node and its queue, in four views of the same nodes."""

from oarlock.scheduler.accounts import Account
from oarlock.scheduler.capacity import Capacity
from oarlock.scheduler.gangs import GangState, Hold
from oarlock.scheduler.model import Node, Pod
from oarlock.scheduler.nodes import NodeIndex, mask_of
from oarlock.scheduler.placement import Picks
from oarlock.scheduler.resources import add_to, as_requests, size_of


class Ledger:
    def __init__(self) -> None:
        self.index = NodeIndex()
        self.free = Capacity()
        """Now. Room that is held for a gang counts as taken."""
        self.soon = Capacity()
        """Once the leaving pods have gone."""
        self.eventually = Capacity()
        """Once every gang that finishes by itself has done so."""
        self.empty = Capacity()
        self.pods: dict[str, Pod] = {}
        self.leaving: dict[str, Pod] = {}
        """Those that are still expected to go."""
        self.residents: list[dict[str, GangState]] = []
        """For each node, the gang of every member on it."""
        self.freed = 0
        """Nodes that may offer more than they did, since the waiting gangs last looked."""
        self.touched = 0
        """Nodes that changed in any way since then."""
        self.reshaped = 0
        """Those of them whose Node object changed."""
        self.charged: dict[Account, None] = {}
        self._pod_counts: list[int] = []
        self._views = (self.free, self.soon, self.eventually, self.empty)

    def set_node(self, name: str, node: Node | None) -> None:
        number = self._number(name)
        before = self.index.nodes[number]
        if before != node:
            for version, times in ((before, -1), (node, 1)):
                if version:
                    for view in self._views:
                        view.resize(number, as_requests(version.allocatable), times)
            self.index.replace(number, node)
            self.reshaped |= 1 << number
            self.freed |= 1 << number
        self._forget_if_unused(name, number)

    def add(self, key: str, pod: Pod, state: GangState | None) -> None:
        self.pods[key] = pod
        if pod.leaves_by is not None:
            self.leaving[key] = pod
        self._count(key, pod, state, self._number(pod.node), 1)

    def remove(self, key: str, state: GangState | None) -> None:
        pod = self.pods.pop(key)
        number = self.index.numbers[pod.node]
        self._count(key, pod, state, number, -1)
        self.leaving.pop(key, None)
        self.freed |= 1 << number
        self._forget_if_unused(pod.node, number)

    def rename(self, old: str, new: str, state: GangState) -> None:
        residents = self.residents[self.index.numbers[self.pods[old].node]]
        if old in residents:
            residents[new] = residents.pop(old)
        for pods in (self.pods, self.leaving, state.members, state.leaving):
            if old in pods:
                pods[new] = pods.pop(old)

    def give_up_on(self, key: str, state: GangState | None) -> None:
        """Stop expecting a leaving pod to go."""
        pod = self.leaving.pop(key)
        number = self.index.numbers[pod.node]
        self.soon.adjust(number, pod.requests, -1)
        self.touched |= 1 << number
        if state:
            state.account.stay(pod.requests, 1)
            self._note(state.account, eased=True)

    def hold(self, state: GangState, picks: Picks) -> None:
        state.hold = Hold(picks, mask_of(node for _, node in picks))
        self._count_hold(state, state.hold, 1)

    def drop_hold(self, state: GangState) -> None:
        if hold := state.hold:
            state.hold = None
            self._count_hold(state, hold, -1)
            self.freed |= hold.mask

    def _count_hold(self, state: GangState, hold: Hold, times: int) -> None:
        for part, node in hold.picks:
            self.free.adjust(node, part.shape.requests, -times)
            self.soon.adjust(node, part.shape.requests, -times)
            add_to(state.account.used, part.shape.requests, times)
            state.account.stay(part.shape.requests, times)
        self.touched |= hold.mask
        self._note(state.account, eased=times < 0)

    def _count(self, key: str, pod: Pod, state: GangState | None, number: int, times: int) -> None:
        requests, stays = pod.requests, key not in self.leaving
        self._pod_counts[number] += times
        self.touched |= 1 << number
        self.free.adjust(number, requests, -times)
        if stays:
            self.soon.adjust(number, requests, -times)
        if state is None or state.gang.endless:
            self.eventually.adjust(number, requests, -times)
        if state is None:
            return
        account = state.account
        add_to(account.used, requests, times)
        if stays:
            account.stay(requests, times)
        if state.gang.endless:
            add_to(account.endless, requests, times)
        self._note(account, eased=times < 0)
        if pod.leaves_by is None:
            state.counts[pod.part] = state.counts.get(pod.part, 0) + times
            state.present_size = round(state.present_size + size_of(requests) * times, 9)
            if times > 0:
                state.members[key], self.residents[number][key] = pod, state
            else:
                del state.members[key], self.residents[number][key]
        elif times > 0:
            state.leaving[key] = pod
        else:
            del state.leaving[key]

    def _note(self, account: Account, eased: bool) -> None:
        self.charged[account] = None
        if eased and account.governed:
            account.eased = True

    def _number(self, name: str) -> int:
        number = self.index.numbers.get(name)
        if number is None:
            number = self.index.add_name(name)
            if number == len(self.residents):
                self.residents.append({})
                self._pod_counts.append(0)
                for view in self._views:
                    view.add_node()
        return number

    def _forget_if_unused(self, name: str, number: int) -> None:
        if not self._pod_counts[number] and self.index.nodes[number] is None:
            self.index.drop_name(name)
