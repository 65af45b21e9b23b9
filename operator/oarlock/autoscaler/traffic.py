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
_LATEST_ANSWERS = 150.0
_LEAST_RATE = 1e-3
_MOST_STRETCH = 2
_TYPICAL = tuple(0.7 * bound for bound in (*PROMPT_BUCKETS, 2 * PROMPT_BUCKETS[-1]))


class Load(NamedTuple):
    rate: float
    """Requests per second."""
    burstiness: float
    """The variance of arrivals over their mean: 1 if they are independent."""
    prompt_tokens: Forecast
    """Per second, that must be computed."""
    lengths: list[tuple[float, float]]
    """Shares of the requests, each with its prompt's length over the mean."""
    output_tokens: Forecast
    """Per second."""
    context: float
    """KV tokens of a running request."""
    local_share: float
    """Of prompt tokens, those that decode engines compute."""

    def scaled(self, factor: float) -> "Load":
        prompts, outputs = (
            Forecast(mean * factor, spread) for mean, spread in (self.prompt_tokens, self.output_tokens)
        )
        return self._replace(rate=self.rate * factor, prompt_tokens=prompts, output_tokens=outputs)


@dataclass(slots=True)
class Mean:
    """Of about the last `memory` samples."""

    total: float = 0
    count: float = 0

    def add(self, total: float, count: float, memory: float = _MIX_REQUESTS) -> None:
        kept = memory / (memory + count)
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
    """Tokens are followed apart from requests, since a rise in requests is often one of short requests."""

    def __init__(self, mix: Mix, daily: DailyPattern) -> None:
        self.mix, self.daily = mix, daily
        self._requests, self._prompts, self._outputs = Tracker(1), Tracker(2), Tracker(1)
        self._latest_prompts = Mean()

    @property
    def settled(self) -> bool:
        """Whether it has watched for long enough to tell noise from change."""
        return self._requests.settled

    def observe(self, now: float, reading: Reading) -> None:
        mix = self.mix
        if reading.offered:
            self._observe_routers(now, reading.offered)
        decoding = [each for each in reading.work if each.pool == DECODE]
        begun = sum(each.done.first_tokens for each in decoding)
        mix.computed.add(sum(each.done.prompt_tokens for each in reading.work), begun)
        mix.local.add(sum(each.done.prompt_tokens for each in decoding), begun)
        mix.context.add(sum(each.after.kv_tokens for each in decoding), sum(each.after.running for each in decoding))
        answered = sum(each.done.finished_output_tokens for each in decoding)
        mix.output.add(answered, sum(each.done.finished for each in decoding), _LATEST_ANSWERS)

    def _observe_routers(self, now: float, offered: Offered) -> None:
        requests, mix = offered.requests, self.mix
        mix.offered.add(offered.prompt_tokens, requests)
        self._latest_prompts.add(offered.prompt_tokens, requests, _LATEST_ANSWERS)
        kept = _MIX_REQUESTS / (_MIX_REQUESTS + requests)
        mix.prompts = [old * kept + new for old, new in zip(mix.prompts, offered.prompts, strict=True)]
        self._requests.observe(requests, offered.seconds)
        self._prompts.observe(offered.prompt_tokens, offered.seconds, mix.offered.value)
        # An answer's length is known only at its end, so the latest ones stand in. The first to end are the short ones.
        if mix.computed.count > 3 * _LATEST_ANSWERS:
            self._outputs.observe(requests * mix.output.value, offered.seconds, mix.output.value)
        self.daily.record(now, requests, offered.seconds)

    def load(self, now: float, ahead: float) -> Load | None:
        """None until a request has been answered."""
        mix = self.mix
        if not (self._requests.started and mix.offered.value and mix.computed.count and mix.output.count):
            return None
        requests, usual = self._requests.forecast(ahead), self.daily.expected(now + ahead)
        rate = max(requests.mean, usual, _LEAST_RATE)
        prompts, outputs = self._prompts.forecast(ahead), self._outputs.forecast(ahead)
        if not self._outputs.settled:
            outputs = Forecast(requests.mean * mix.output.value, requests.spread)
        if rate > requests.mean:
            prompts = prompts._replace(mean=max(prompts.mean, rate * mix.offered.value))
            outputs = outputs._replace(mean=max(outputs.mean, rate * mix.output.value))
        # After a lone burst the count of requests may fall sooner than the tokens, which would imply giant requests.
        longest = _MOST_STRETCH * max(self._latest_prompts.value, mix.offered.value)
        rate = max(rate, prompts.mean / longest, outputs.mean / (_MOST_STRETCH * max(mix.output.value, 1)))
        count = sum(mix.prompts)
        mean = sum(each * typical for each, typical in zip(mix.prompts, _TYPICAL, strict=True)) / count
        answer = mix.output.value / 2
        context = mix.context.value or mix.offered.value + answer
        return Load(
            rate,
            max(self._requests.dispersion.value, 1),
            Forecast(prompts.mean * mix.computed.value / mix.offered.value, prompts.spread),
            [(each / count, typical / mean) for each, typical in zip(mix.prompts, _TYPICAL, strict=True) if each > 0.1],
            outputs,
            context * (prompts.mean / rate + answer) / (mix.offered.value + answer),
            mix.local.total / mix.computed.total if mix.computed.total else 0,
        )
