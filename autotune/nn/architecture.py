"""A decoder's description and its arithmetic. Needs no torch."""

import math
from dataclasses import dataclass
from typing import Literal

from autotune.nn.footprint import Footprint
from autotune.nn.geometry import Geometry

NORM_EPS = 1e-6
TAPS = 3
"""The length of the short convolution."""


@dataclass(frozen=True)
class Architecture:
    """The defaults are GPT-2's block without tied embeddings. Techniques change them."""

    width: int
    layers: int
    heads: int
    vocab_size: int
    seq_len: int
    pre_norm: bool = True
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    qk_norm: bool = False
    bias: bool = True
    mlp: Literal["gelu", "relu2", "swiglu"] = "gelu"
    positions: Literal["learned", "rotary", "alibi"] = "learned"
    tied: bool = False
    zero_init: bool = False
    fused_attention: bool = False
    query_group: int = 1
    """The most query heads that share a key head."""
    window: int = 0
    """How many positions each can see, itself included. Zero for all."""
    short_convolution: bool = False
    layer_scale: float | None = None
    orthogonal_init: bool = False

    @property
    def kv_heads(self) -> int:
        return self.heads // max(size for size in range(1, self.query_group + 1) if self.heads % size == 0)

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.width // self.heads

    @property
    def hidden(self) -> int:
        """The MLP's width. A gated MLP has three matrices, so it is narrower at equal size."""
        return 8 * round(self.width / 3) if self.mlp == "swiglu" else 4 * self.width

    @property
    def block_matrices(self) -> list[tuple[int, int]]:
        """The (outputs, inputs) of every weight matrix in one block."""
        ups = 2 if self.mlp == "swiglu" else 1
        attention = [(rows, self.width) for rows in (self.width, self.key_width, self.key_width, self.width)]
        return attention + [(self.hidden, self.width)] * ups + [(self.width, self.hidden)]

    @property
    def matrix_params(self) -> int:
        """Weights that take part in a matrix product: the blocks and the output layer."""
        block = sum(rows * columns for rows, columns in self.block_matrices)
        return self.layers * block + self.vocab_size * self.width

    @property
    def weights(self) -> int:
        tables = (0 if self.tied else self.vocab_size) + (self.seq_len if self.positions == "learned" else 0)
        norm = self.width * (2 if self.bias and self.norm == "layernorm" else 1)
        biases = sum(rows for rows, _ in self.block_matrices) if self.bias else 0
        vectors = 2 * norm + biases + (2 * self.width // self.heads if self.qk_norm else 0)
        vectors += TAPS * (self.width + 2 * self.key_width) * self.short_convolution
        vectors += 2 * self.width * (self.layer_scale is not None)
        return self.matrix_params + tables * self.width + self.layers * vectors + norm

    @property
    def attention_flops(self) -> int:
        """Per token, forward. The masked half is counted, as torch's own counter does."""
        length, window = self.seq_len, self.window
        pairs = math.ceil(length / window) * 2 * window**2 if window and length > 2 * window else length**2
        return math.ceil(4 * self.layers * self.width * pairs / length)

    @property
    def forward_flops(self) -> int:
        """Per token. The backward pass costs twice this."""
        return 2 * self.matrix_params + self.attention_flops

    @property
    def geometry(self) -> Geometry:
        return Geometry(
            width=self.width,
            layers=self.layers,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.width // self.heads,
            hidden=self.hidden,
            vocab_size=self.vocab_size,
            gated=self.mlp == "swiglu",
            tied=self.tied,
            fused_attention=self.fused_attention,
            qk_norm=self.qk_norm,
            # Slopes belong to particular heads, and taps reach across the pieces of a sequence.
            splits=frozenset({"pp"} if self.positions == "alibi" or self.short_convolution else {"tp", "pp", "sp"}),
        )

    @property
    def footprint(self) -> Footprint:
        head = 2 * self.vocab_size * self.width
        return Footprint(
            seq_len=self.seq_len,
            weights=self.weights,
            trained_weights=self.weights,
            forward_flops=self.forward_flops,
            training_flops=3 * self.forward_flops,
            layers=self.layers,
            activations=self.layers * self.width,
            attention_flops=3 * self.attention_flops,
            logits=self.vocab_size,
            matrices=tuple(self.block_matrices) * self.layers,
            head_flops=3 * head,
            block_flops=self.forward_flops - head,
            geometry=self.geometry,
        )
