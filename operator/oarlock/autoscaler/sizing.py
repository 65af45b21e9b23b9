"""From predicted misses to replica counts, within bounds and a GPU budget."""

from collections.abc import Callable, Mapping

from oarlock.autoscaler.model import Bounds

Misses = Callable[[int], float]


def fewest(misses: Misses, allowed: float, near: int, most: int) -> int:
    """The fewest replicas that miss no more than is allowed, or `most + 1`. It searches outward from `near`."""
    low, high = 0, most + 1
    probe, stride = min(max(near, 1), most), 1
    while high - low > 1:
        if misses(probe) <= allowed:
            high, probe = probe, probe - stride
        else:
            low, probe = probe, probe + stride
        stride *= 2
        if not low < probe < high:
            probe = (low + high) // 2
    return high


def within_budget(
    wanted: Mapping[str, int],
    current: Mapping[str, int],
    bounds: Mapping[str, Bounds],
    budget: int,
    pain: Callable[[str, int], float],
) -> dict[str, int]:
    """Takes away the replicas whose loss hurts least. Minimums, and one replica of a pool in use, stay."""
    sizes = dict(wanted)
    while sum(size * bounds[pool].gpus for pool, size in sizes.items()) > budget:
        spare = [pool for pool, size in sizes.items() if size > max(bounds[pool].least, 1)]
        if not spare:
            break

        def loss(pool: str) -> float:
            size = sizes[pool]
            # A replica that runs is worth more than one that must start, so GPUs don't go back and forth.
            return (pain(pool, size - 1) - pain(pool, size)) / bounds[pool].gpus * (2 if size <= current[pool] else 1)

        sizes[min(spare, key=loss)] -= 1
    return sizes
