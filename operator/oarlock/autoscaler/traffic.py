"""The offered load: how many requests, how long their prompts and answers are, and where all that is heading.

Rate and prompts come from the routers, which count a request before they queue or refuse it. What engines complete
would never show more load than there is capacity.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock.autoscaler.daily import DailyPattern
from oarlock.autoscaler.meter import Offered, Reading
from oarlock.autoscaler.model import DECODE, PROMPT_BUCKETS
from oarlock.autoscaler.tracker import Forecast, Tracker

_MIX_REQUESTS = 3000.0
_TYPICAL = tuple(0.7 * bound for bound in (*PROMPT_BUCKETS, 2 * PROMPT_BUCKETS[-1]))


class Load(NamedTuple):
    rate: Forecast
    burstiness: float
    """The variance of arrivals over their mean: 1 if they are independent."""
    prompt: Forecast
    """Tokens that must be computed."""
    lengths: list[tuple[float, float]]
    """Shares of the requests, each with its prompt's length over the mean."""
    output: Forecast
    context: float
    """KV tokens of a running request."""
    local_share: float
    """Of prompt tokens, those that decode engines compute."""


@dataclass(slots=True)
class Mean:
    """Of about the last `_MIX_REQUESTS` samples."""

    total: float = 0
    count: float = 0

    def add(self, total: float, count: float) -> None:
        kept = _MIX_REQUESTS / (_MIX_REQUESTS + count)
        self.total, self.count = self.total * kept + total, self.count * kept + count

    @property
    def value(self) -> float:
        return self.total / self.count if self.count else 0


@dataclass(slots=True)
class Mix:
    """What requests are like. All of it is stored, and so survives a restart."""

    prompts: list[float] = field(default_factory=lambda: [0.0] * len(_TYPICAL))
    offered: Mean = field(default_factory=Mean)
    """Prompt tokens, as the router estimates them."""
    computed: Mean = field(default_factory=Mean)
    """Prompt tokens, as engines count them, without those that were cached."""
    local: Mean = field(default_factory=Mean)
    output: Mean = field(default_factory=Mean)
    context: Mean = field(default_factory=Mean)


class Traffic:
    def __init__(self, mix: Mix, daily: DailyPattern) -> None:
        self.mix, self.daily = mix, daily
        self.rate = Tracker(counts=True, floor=1 / 60)
        self._prompt = Tracker(counts=False, floor=1)
        self._output = Tracker(counts=False, floor=1)

    def observe(self, now: float, reading: Reading) -> None:
        if reading.offered:
            self._observe_routers(now, reading.offered)
        decoding = [each for each in reading.work if each.pool == DECODE]
        begun = sum(each.done.first_tokens for each in decoding)
        self.mix.computed.add(sum(each.done.prompt_tokens for each in reading.work), begun)
        self.mix.local.add(sum(each.done.prompt_tokens for each in decoding), begun)
        self.mix.context.add(sum(each.after.kv_tokens for each in decoding), sum(e.after.running for e in decoding))
        if finished := sum(each.done.finished for each in decoding):
            tokens = sum(each.done.finished_output_tokens for each in decoding)
            self._output.observe(now, tokens, finished)
            self.mix.output.add(tokens, finished)

    def _observe_routers(self, now: float, offered: Offered) -> None:
        requests = offered.requests
        self.rate.observe(now, requests, offered.seconds)
        self.daily.record(now, requests, offered.seconds)
        if requests:
            self._prompt.observe(now, offered.prompt_tokens, requests)
            self.mix.offered.add(offered.prompt_tokens, requests)
            kept = _MIX_REQUESTS / (_MIX_REQUESTS + requests)
            self.mix.prompts = [old * kept + new for old, new in zip(self.mix.prompts, offered.prompts, strict=True)]

    def load(self, now: float, ahead: float) -> Load | None:
        """None until a request has been answered."""
        mix = self.mix
        if not (self.rate.started and mix.offered.value and mix.computed.count and mix.output.value):
            return None
        rate = self.rate.forecast(ahead)
        prompt = self._prompt.forecast(ahead) if self._prompt.started else Forecast(mix.offered.value, 0)
        output = self._output.forecast(ahead) if self._output.started else Forecast(mix.output.value, 0)
        usual = mix.offered.value + mix.output.value / 2
        requests = sum(mix.prompts)
        mean = sum(count * typical for count, typical in zip(mix.prompts, _TYPICAL, strict=True)) / requests
        return Load(
            Forecast(max(rate.mean, self.daily.expected(now + ahead)), rate.spread),
            max(self.rate.dispersion, 1),
            Forecast(prompt.mean * mix.computed.value / mix.offered.value, prompt.spread),
            [(n / requests, typical / mean) for n, typical in zip(mix.prompts, _TYPICAL, strict=True) if n > 0.1],
            output,
            (mix.context.value or usual) * (prompt.mean + output.mean / 2) / usual,
            mix.local.total / mix.computed.total if mix.computed.total else 0,
        )
