"""The random generator of a scene."""

from numpy.random import Generator


class SceneGenerator(Generator):
    """NumPy's generator, with the further scalar distributions that the layouts use."""

    def log_uniform(self, low: float, high: float) -> float:
        """A positive number whose logarithm is uniform."""
        return low * (high / low) ** self.random()

    def bernoulli(self, probability: float) -> bool:
        """True with `probability`."""
        return self.random() < probability

    def discrete_uniform(self, low: int, high: int) -> int:
        """An integer from `low` to `high` inclusive."""
        return int(self.integers(low, high + 1))

    def categorical(self, **weights: float) -> str:
        """One of the keywords, with a probability proportional to its weight."""
        remainder = self.random() * sum(weights.values())
        selected = (name for name, weight in weights.items() if (remainder := remainder - weight) < 0)
        return next(selected, next(iter(weights)))
