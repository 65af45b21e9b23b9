"""Least squares with coefficients that can't be negative, since more work never takes less time.

Only the normal equations are kept, so a fit takes the same few numbers however long it has been learning.
"""

from collections.abc import Sequence
from dataclasses import dataclass

_RIDGE = 1e-9


@dataclass(slots=True)
class Regression:
    gram: list[list[float]]
    moments: list[float]
    weight: float = 0.0

    @classmethod
    def of(cls, features: int) -> "Regression":
        return cls([[0.0] * features for _ in range(features)], [0.0] * features)

    def add(self, features: Sequence[float], value: float, weight: float = 1.0) -> None:
        """Errors count relative to `value`, so that a slow sample weighs no more than a quick one."""
        self.weight += weight
        weight /= value * value
        for index, (row, feature) in enumerate(zip(self.gram, features, strict=True)):
            scaled = weight * feature
            self.moments[index] += scaled * value
            for column, other in enumerate(features):
                row[column] += scaled * other

    def faded(self, factor: float) -> "Regression":
        gram = [[cell * factor for cell in row] for row in self.gram]
        return Regression(gram, [moment * factor for moment in self.moments], self.weight * factor)

    def solve(self) -> list[float]:
        free = [index for index, row in enumerate(self.gram) if row[index] > 0]
        while True:
            solution = dict(zip(free, self._unconstrained(free), strict=True))
            worst = min(free, key=lambda index: solution[index] * self.gram[index][index] ** 0.5, default=None)
            if worst is None or solution[worst] >= 0:
                return [solution.get(index, 0.0) for index in range(len(self.moments))]
            free.remove(worst)

    def _unconstrained(self, free: list[int]) -> list[float]:
        rows = [[*(self.gram[i][j] * (1 + _RIDGE * (i == j)) for j in free), self.moments[i]] for i in free]
        for index in range(len(rows)):
            pivot = [cell / rows[index][index] for cell in rows[index]]
            rows = [[cell - row[index] * other for cell, other in zip(row, pivot, strict=True)] for row in rows]
            rows[index] = pivot
        return [row[-1] for row in rows]
