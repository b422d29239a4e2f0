"""The elementwise work of an ascent on one batch, written on the array API. `compiled.py` does it faster on a CPU."""

from __future__ import annotations

from dataclasses import dataclass

from relucid.bounding.device import Batch, Device
from relucid.bounding.open_units import OpenUnits, Relaxed
from relucid.core.arrays import Array


@dataclass(frozen=True)
class Stepper:
    """Batches are [row, column], and a total is [column]."""

    device: Device

    def width_for(self, count: int) -> int:
        """How many columns a batch of so many subproblems must have."""
        return count

    def relaxed(self, units: OpenUnits, states: Array, dtypes: tuple[str, ...]) -> list[Relaxed]:
        return units.relaxed(states, self.device, dtypes)

    def add_constants(self, bias: Batch, error: Batch, coefficients: Batch, total: Batch) -> None:
        """Add to `total` the least that the coefficients times the bias can be, give or take the error."""
        total += bias @ coefficients - error @ self.device.xp.abs(coefficients)

    def add_bias(self, bias: Batch, sums: Batch) -> None:
        sums += bias[:, None]

    def lowest_corner(self, slopes: Batch) -> tuple[Batch, Batch]:
        """How far each column times a point of [-1, 1]^n can fall, rounded to nearest; and where. `slopes` is lost."""
        xp = self.device.xp
        fall = xp.ones_like(slopes[:, :1]).T @ xp.abs(slopes)
        slopes *= -1e30  # clipping then gives the opposite sign, faster than `sign` does
        return fall[0], xp.clip(slopes, -1.0, 1.0)

    def copy_columns(self, is_copied: Batch, source: Batch, target: Batch) -> None:
        """On a large array, two products are several times as fast as `where`."""
        xp = self.device.xp
        target *= xp.astype(~is_copied, target.dtype)
        target += source * xp.astype(is_copied, target.dtype)
