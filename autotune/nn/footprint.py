"""What a model costs to run, in terms that fit any model. Needs no torch."""

from dataclasses import dataclass

NEWTON_SCHULZ_STEPS = 5


@dataclass(frozen=True)
class Footprint:
    """Amounts are for one token; where a task's examples are not sequences, for one example."""

    seq_len: int
    weights: int
    trained_weights: int
    forward_flops: float
    training_flops: float
    """Forward and backward."""
    layers: int
    """Blocks of about a dozen kernels each."""
    activations: float
    """Numbers on the residual stream, summed over the layers."""
    activation_bytes: float
    """Kept for the backward pass."""
    attention_flops: float = 0.0
    """The part of `training_flops` that is attention, which runs slower."""
    logits: float = 0.0
    frozen_weight_bytes: float = 4.0
    matrices: tuple[tuple[int, int], ...] = ()
    """The (outputs, inputs) of each trained parameter whose role is `matrix`."""
    seconds: float | None = None
    """Set where the time for a token is given, and not to be predicted."""

    @property
    def scoring_share(self) -> float:
        """The time to allow for scoring a token, against training on it, with a margin for a busy machine."""
        return 1.5 * self.forward_flops / (self.training_flops or 1.0)


def orthogonalise_flops(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return NEWTON_SCHULZ_STEPS * (4 * short * short * long + 2 * short**3)
