"""Defines the grid of noise levels on which a few-step model is trained and sampled."""

import dataclasses

import numpy as np

from pallas_kernels.shapes import Float
from sparsereel.diffusion.flow import shifted

_BELOW_THE_BOUNDARY = 1e-4  # A step that began on the boundary itself would go to the high-noise expert.


@dataclasses.dataclass(frozen=True)
class Intervals:
    """Cuts one transformer's noise levels into intervals that are even before the shift, and those into steps."""

    count: int
    steps: int  # for which the model's own output layer is trained
    shift: float
    level_range: tuple[float, float] = (0, 1)  # on one expert's side of the boundary

    @property
    def levels(self) -> Float[np.ndarray, " edges"]:
        """The intervals' edges, from the highest level down."""
        ends = np.array([level - _BELOW_THE_BOUNDARY * (0 < level < 1) for level in self.level_range])
        low, high = shifted(ends, 1 / self.shift)
        return shifted(np.linspace(high, low, self.count + 1), self.shift)

    @property
    def step_counts(self) -> list[int]:
        """The numbers of steps that training covers: its own, and half and twice as many where the grid holds them."""
        counts = (self.steps / 2, self.steps, 2 * self.steps)
        return [int(count) for count in counts if count % 1 == self.count % count == 0]

    def spans(self, steps: int) -> Float[np.ndarray, "starts count"]:
        """Returns, for a step of 1 / `steps` of the grid from each edge, how far the level falls in each interval."""
        offsets = np.arange(self.count) - np.arange(self.count)[:, None]
        return np.diff(self.levels) * ((offsets >= 0) & (offsets < self.count // steps))

    def shares(self, steps: int) -> Float[np.ndarray, "starts count"]:
        """Returns the weight of each interval's velocity in the mean velocity of such a step."""
        spans = self.spans(steps)
        return spans / spans.sum(axis=1, keepdims=True)
