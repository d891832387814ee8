"""A cautious estimate of what fits on one device. A real step has the last word."""

from autotune.nn.footprint import Footprint

_USABLE = 0.8


def tokens_that_fit(footprint: Footprint, ranks: int, zero: int, memory_bytes: float) -> float:
    """The largest micro-batch, in tokens. Negative if the model alone is too large."""
    trained = footprint.trained_weights
    frozen_bytes = footprint.frozen_weight_bytes * (footprint.weights - trained)
    if 4 * trained + frozen_bytes > _USABLE * memory_bytes:
        return -1.0  # every rank builds the whole model before any of it is sharded
    # Optimizer state; gradients and the buffer that reduces them; weights and their low-precision copy.
    per_weight = sum(size / ranks if zero >= stage else size for stage, size in ((1, 8), (2, 8), (3, 6)))
    fixed = per_weight * trained + frozen_bytes / (ranks if zero == 3 else 1)
    return (_USABLE * memory_bytes - fixed) / max(1.0, footprint.activation_bytes)
