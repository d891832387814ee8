"""A cautious estimate of what fits on one device. A real step has the last word."""

from autotune.nn.architecture import Architecture

_USABLE = 0.8
_ACTIVATION_BYTES = 80  # for each token, layer and channel
_SCORE_BYTES = 12  # for each attention score, when they are stored


def tokens_that_fit(architecture: Architecture, ranks: int, zero: int, memory_bytes: float) -> float:
    """The largest micro-batch, in tokens. Negative if the model alone is too large."""
    if 4 * architecture.weights > _USABLE * memory_bytes:
        return -1.0  # every rank builds the whole model in fp32 before any of it is sharded
    # Optimizer state; gradients and the buffer that reduces them; weights and their low-precision copy.
    per_weight = sum(size / ranks if zero >= stage else size for stage, size in ((1, 8), (2, 8), (3, 6)))
    per_token = _ACTIVATION_BYTES * architecture.width
    if not architecture.fused_attention:
        per_token += _SCORE_BYTES * architecture.heads * architecture.seq_len
    return (_USABLE * memory_bytes - per_weight * architecture.weights) / (architecture.layers * per_token)
