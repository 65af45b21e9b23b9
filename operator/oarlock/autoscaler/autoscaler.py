"""One deployment's autoscaler: read the counters, learn, forecast, size.

Sizes come from the offered load and the learned costs, never from the current size times an error. So replicas that
are still starting count, and a removal is judged by the latency that it would leave.
"""

from collections import deque
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Literal

from oarlock.autoscaler.capacity import Capacity, Costs, Learner
from oarlock.autoscaler.daily import DailyPattern
from oarlock.autoscaler.decision import Basis, Decision, Reason
from oarlock.autoscaler.latency import Predictor
from oarlock.autoscaler.meter import Meter
from oarlock.autoscaler.model import DECODE, INTERVAL, PREFILL, Goal, Snapshot
from oarlock.autoscaler.sizing import Misses, fewest, within_budget
from oarlock.autoscaler.traffic import Load, Mix, Traffic

ALLOWED_MISSES = 0.01
"""The share of requests that a pool may be expected to serve too slowly."""
_RELUCTANCE = 2.0
"""A removal must leave misses this many times below what is allowed, so that noise doesn't undo it."""
_LEAST_HOLD = 60.0
_LEAST_IDLE = 300.0


@dataclass(slots=True)
class Memory:
    """What was learned, to hand back after a restart."""

    version: Literal[1] = 1
    capacity: Capacity = field(default_factory=Capacity)
    mix: Mix = field(default_factory=Mix)
    daily: DailyPattern = field(default_factory=DailyPattern)


class Autoscaler:
    def __init__(self, memory: Memory | None = None) -> None:
        self.memory = memory or Memory()
        self._meter = Meter()
        self._learner = Learner(self.memory.capacity)
        self._traffic = Traffic(self.memory.mix, self.memory.daily)
        self._wishes: dict[str, deque[tuple[float, int]]] = {}
        self._active_at: float | None = None
        self._steps = 0
        self._costs: Costs | None = None

    def engines_changed(self) -> None:
        """Call it when the model, its arguments or the hardware are others than those it learned from."""
        self.memory.capacity = self._learner.capacity = self.memory.capacity.doubted()

    def step(self, snapshot: Snapshot, goal: Goal) -> Decision:
        now, reading = snapshot.now, self._meter.read(snapshot)
        self._learner.learn(reading.work, snapshot.start_ups, split=PREFILL in goal.pools)
        self._traffic.observe(now, reading)
        current = {
            pool: min(max(snapshot.pools[pool].size, bounds.least), bounds.most) for pool, bounds in goal.pools.items()
        }
        routers = [router for router in snapshot.routers.values() if router]
        start_up = self.memory.capacity.start_up
        in_use = any(router.in_flight for router in routers) or bool(reading.offered and reading.offered.requests)
        in_use |= self.memory.daily.expected(now + start_up + INTERVAL) * _LEAST_IDLE >= 1
        if in_use or (any(current.values()) and (reading.failed or not routers or self._active_at is None)):
            self._active_at = now

        if not routers:
            return self._hold(now, current, goal, Reason.NO_METRICS)
        idle_after = max(_LEAST_IDLE, 3 * start_up) if goal.scale_down_after is None else goal.scale_down_after
        if self._active_at is None or now - self._active_at > idle_after:
            self._wishes.clear()
            return Decision({pool: bounds.least for pool, bounds in goal.pools.items()}, Reason.IDLE, goal)
        awake = {pool: max(size, in_use) for pool, size in current.items()}
        load = self._traffic.load(now, start_up + INTERVAL)
        if load is None or (costs := self._fitted_costs()) is None:
            reason = Reason.NO_METRICS if reading.failed and not reading.work else Reason.LEARNING
            return self._hold(now, awake, goal, reason if awake == current else Reason.WAKING)
        if not in_use:
            asleep = {pool: bounds._replace(most=0) for pool, bounds in goal.pools.items() if not current[pool]}
            goal = replace(goal, pools={**goal.pools, **asleep})
        may_shrink = not reading.failed and (self._traffic.settled or goal.scale_down_after is not None)
        return self._size(snapshot, goal, current, load, costs, may_shrink)

    def _fitted_costs(self) -> Costs | None:
        self._steps += 1
        if self._costs is None or self._steps < 100 or self._steps % 4 == 0:
            self._costs = self.memory.capacity.costs(generates=self.memory.mix.output.value > 1)
        return self._costs

    def _hold(self, now: float, sizes: dict[str, int], goal: Goal, reason: Reason) -> Decision:
        if goal.gpu_budget is not None:
            sizes = within_budget(sizes, sizes, goal.pools, goal.gpu_budget, lambda _, size: 1 / size)
        self._wishes = {pool: deque([(now, size)]) for pool, size in sizes.items()}
        return Decision(sizes, reason, goal)

    def _size(
        self, snapshot: Snapshot, goal: Goal, current: dict[str, int], load: Load, costs: Costs, may_shrink: bool
    ) -> Decision:
        start_up = self.memory.capacity.start_up
        horizon = 2 * max(start_up, _LEAST_HOLD)
        waiting = {
            pool: sum(engine.waiting for engine in state.engines.values() if engine)
            for pool, state in snapshot.pools.items()
        }
        queued = sum(router.queued for router in snapshot.routers.values() if router)
        prompting = PREFILL if PREFILL in goal.pools else DECODE
        first, per_token = goal.time_to_first_token, goal.time_per_output_token
        predictor = Predictor(costs, load, first, per_token, horizon)
        # The routers' queue waits for prefill while every prefill engine has work, and otherwise for room in a batch.
        computing = all(engine is None or engine.running for engine in snapshot.pools[prompting].engines.values())
        waiting[prompting if computing else DECODE] += queued
        answers = predictor
        if waiting[DECODE]:
            catching_up = load.scaled(1 + waiting[DECODE] / horizon / load.rate)
            answers = Predictor(costs, catching_up, first, per_token, horizon)
        ready = len(snapshot.pools[prompting].engines)
        backlog = waiting[prompting] * predictor.prompt_seconds
        growth = predictor.prompt_work - ready
        backlog_then = max(backlog + growth * start_up, 0) if backlog else 0

        @cache
        def misses(pool: str, size: int) -> float:
            late = predictor.late_first_tokens(size, backlog_then) if pool == prompting else 0
            local_share = 1 if pool == prompting else load.local_share
            return late + (answers.slow_answers(size, local_share) if pool == DECODE else 0)

        needed, sizes = {}, {}
        for pool, bounds in goal.pools.items():
            needed[pool], wish = self._wish(partial(misses, pool), current[pool], bounds.most)
            wish = max(min(wish, bounds.most), bounds.least, 0 if may_shrink else current[pool])
            hold = max(start_up, _LEAST_HOLD) if goal.scale_down_after is None else goal.scale_down_after
            sizes[pool] = min(self._highest_lately(pool, snapshot.now, wish, current[pool], hold), bounds.most)
        reason = Reason.SIZED
        if any(needed[pool] > bounds.most > bounds.least for pool, bounds in goal.pools.items()):
            reason = Reason.AT_MAXIMUM
        if goal.gpu_budget is not None:
            # Where a pool misses everything at either size, what counts is how far it falls short.
            sizes = within_budget(
                sizes, current, goal.pools, goal.gpu_budget, lambda p, n: misses(p, n) + _shortfall(needed[p], n)
            )
            if any(sizes[pool] < min(needed[pool], bounds.most) for pool, bounds in goal.pools.items()):
                reason = Reason.OVER_BUDGET
        if not (predictor.first_token.reachable and predictor.per_token.reachable):
            reason = Reason.UNREACHABLE
        return Decision(sizes, reason, goal, Basis(load, predictor, needed, start_up, sum(waiting.values())))

    @staticmethod
    def _wish(misses: Misses, current: int, most: int) -> tuple[int, int]:
        """The size that is needed, and the size to have."""
        needed = fewest(misses, ALLOWED_MISSES, current, most)
        if needed >= current:
            return needed, needed
        return needed, min(fewest(misses, ALLOWED_MISSES / _RELUCTANCE, needed, most), current)

    def _highest_lately(self, pool: str, now: float, wish: int, current: int, hold: float) -> int:
        """A replica that is removed too soon costs a start-up to get back, so it stays for about that long."""
        wishes = self._wishes.setdefault(pool, deque([(now, current)]))
        while wishes and wishes[-1][1] <= wish:
            wishes.pop()
        wishes.append((now, wish))
        while now - wishes[0][0] > hold:
            wishes.popleft()
        # A size that the budget refused is not made up for later.
        return max(wish, min(wishes[0][1], current))


def _shortfall(needed: int, size: int) -> float:
    return max(needed / size - 1, 0)
