"""The cost model's constants. Everything else in it is arithmetic on the model, the layout and the hardware."""

from typing import NamedTuple


class Constants(NamedTuple):
    products: float
    """The share of a device's sustained rate that a training step's matrix products reach."""
    operands: float
    """How much of the time to move a product's operands is not hidden by its arithmetic."""
    attention: float
    """The share of the sustained rate that fused attention reaches, were memory no limit."""
    attention_tile: float
    """Operations for each number that fused attention moves."""
    passes: float
    """How often a block's activations are read or written, forward and backward."""
    launch_seconds: float
    """The host's time to launch one block's kernels, forward and backward."""
    collective_seconds: float
    """The host's time to launch one collective."""
    overlap: float
    """How much of the traffic that runs beside a pass hides behind its arithmetic."""


CONSTANTS = {
    # From `python -m reports.layouts.constants`, on published runs.
    "cuda": Constants(1.0, 0.43, 1.0, 160.0, 12.0, 0.0036, 0.00024, 0.84),
    # A first guess for one core. Every run corrects it by its own measurements.
    "cpu": Constants(1.0, 0.0, 0.2, 1e9, 15.0, 1.5e-3, 3e-4, 0.0),
}
