"""The built-in causal language model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from autotune.nn.architecture import NORM_EPS, Architecture
from autotune.nn.attention import Attention, rotary_turns
from autotune.nn.head import Head, for_matmul


def _norm(architecture: Architecture) -> nn.Module:
    if architecture.norm == "rmsnorm":
        return nn.RMSNorm(architecture.width, eps=NORM_EPS)
    return nn.LayerNorm(architecture.width, eps=NORM_EPS, bias=architecture.bias)


class Mlp(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, hidden, bias = architecture.width, architecture.hidden, architecture.bias
        self.kind = architecture.mlp
        self.up = nn.Linear(width, hidden, bias)
        self.gate = nn.Linear(width, hidden, bias) if self.kind == "swiglu" else None
        self.out = nn.Linear(hidden, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        x = for_matmul(x)
        hidden = self.up(x)
        if self.gate is not None:
            hidden = functional.silu(self.gate(x)) * hidden
        elif self.kind == "relu2":
            hidden = functional.relu(hidden)
            hidden = hidden * hidden  # square() would be autocast up to fp32 on a GPU
        else:
            hidden = functional.gelu(hidden)
        output: Tensor = self.out(hidden)
        return output


class _Gain(nn.Module):
    def __init__(self, width: int, start: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), start))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class Block(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.pre_norm = architecture.pre_norm
        self.attention_norm, self.mlp_norm = _norm(architecture), _norm(architecture)
        self.attention, self.mlp = Attention(architecture), Mlp(architecture)
        self.attention_gain, self.mlp_gain = (
            nn.Identity() if architecture.layer_scale is None else _Gain(architecture.width, architecture.layer_scale)
            for _ in range(2)
        )

    def forward(self, x: Tensor, turns: Tensor | None) -> Tensor:
        if self.pre_norm:
            x = x + self.attention_gain(self.attention(self.attention_norm(x), turns))
            output: Tensor = x + self.mlp_gain(self.mlp(self.mlp_norm(x)))
        else:
            x = self.attention_norm(x + self.attention_gain(self.attention(x, turns)))
            output = self.mlp_norm(x + self.mlp_gain(self.mlp(x)))
        return output


class Decoder(nn.Module):
    first_position = 0
    """Of the tokens that it is given: not zero where ranks share a sequence."""

    def __init__(self, architecture: Architecture, place: Callable[[nn.Module], None] | None = None) -> None:
        """`place` is given each block as soon as it has its values."""
        super().__init__()
        self.architecture = architecture
        width = architecture.width
        self.embedding = nn.Embedding(architecture.vocab_size, width)
        learned = architecture.positions == "learned"
        self.positions = nn.Embedding(architecture.seq_len, width) if learned else None
        self.blocks = nn.ModuleList()
        for _ in range(architecture.layers):
            self.blocks.append(block := Block(architecture))
            self._initialise("block", block)
            if place:
                place(block)
        self.norm = _norm(architecture)
        self.head = Head(width, architecture.vocab_size, bias=False)
        for name, part in self.named_children():
            if part is not self.blocks:
                self._initialise(name, part)
        if architecture.tied:
            self.head.weight = self.embedding.weight

    def _initialise(self, prefix: str, part: nn.Module) -> None:
        scale = self.architecture.width**-0.5
        for name, module in part.named_modules(prefix=prefix):
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=scale)
            elif isinstance(module, nn.Linear):
                std = module.in_features**-0.5
                if name.endswith(("out", "head")):
                    std *= 0.0 if self.architecture.zero_init else (2 * self.architecture.layers) ** -0.5
                if self.architecture.orthogonal_init:
                    nn.init.orthogonal_(module.weight, gain=std * math.sqrt(max(module.weight.shape)))
                else:
                    nn.init.normal_(module.weight, std=std)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, tokens: Tensor, targets: Tensor | None = None, reduction: str = "mean") -> Tensor:
        """Logits; or, given targets, the cross-entropy in nats."""
        architecture, first = self.architecture, self.first_position
        positions = torch.arange(first, first + tokens.size(1), device=tokens.device)
        # Small weights suit a tied output layer; scaling them gives the blocks a unit-sized input.
        x, turns = self.embedding(tokens), None
        if self.positions is not None:
            x = x + self.positions(positions)
        elif architecture.positions == "rotary":
            turns = rotary_turns(positions, architecture.width // architecture.heads)
        x = x * math.sqrt(architecture.width)
        for block in self.blocks:
            x = block(x, turns)
        output: Tensor = self.head(self.norm(x), targets)
        if targets is not None and reduction == "mean":
            output = output / (targets >= 0).sum()
        return output
