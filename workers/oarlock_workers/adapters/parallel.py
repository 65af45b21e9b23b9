"""Work on a million names in threads, with memory for only a few."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from oarlock_workers.adapters.records import AdapterError

THREADS = 16
_AHEAD = 4
T = TypeVar("T")
R = TypeVar("R")


def each(work: Callable[[T], R], items: Iterable[T], threads: int = THREADS) -> Iterator[tuple[T, R | AdapterError]]:
    """Results in the order of `items`. A refusal is a result; a failure of the storage ends it all."""

    def attempt(item: T) -> tuple[T, R | AdapterError]:
        try:
            return item, work(item)
        except AdapterError as error:
            return item, error

    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[tuple[T, R | AdapterError]]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(attempt, item))
            while pending and (pending[0].done() or len(pending) >= _AHEAD * threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
