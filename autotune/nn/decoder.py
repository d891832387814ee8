"""The built-in causal language model."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from autotune.nn.architecture import Architecture
from autotune.nn.head import Head, for_matmul

_ROTARY_BASE = 10_000.0
_NORM_EPS = 1e-6


def _norm(architecture: Architecture) -> nn.Module:
    if architecture.norm == "rmsnorm":
        return nn.RMSNorm(architecture.width, eps=_NORM_EPS)
    return nn.LayerNorm(architecture.width, eps=_NORM_EPS, bias=architecture.bias)


def _turns(positions: Tensor, head_size: int) -> Tensor:
    """Unit complex numbers that rotate each pair of channels by its position."""
    rates = _ROTARY_BASE ** -(torch.arange(0, head_size, 2, device=positions.device) / head_size)
    angles = positions[:, None, None] * rates
    return torch.polar(torch.ones_like(angles), angles)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


class _HeadNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """In fp32, whatever the weight is kept in."""
        return functional.rms_norm(x, self.normalized_shape, self.weight.float(), self.eps)


class Attention(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, bias = architecture.width, architecture.bias
        self.head_size = width // architecture.heads
        kernel = _fused_attention if architecture.fused_attention else _plain_attention
        self.mix: Callable[[Tensor, Tensor, Tensor], Tensor] = partial(_by_head, kernel)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias) for _ in range(4))
        self.query_norm, self.key_norm = (
            _HeadNorm(self.head_size, eps=_NORM_EPS) if architecture.qk_norm else nn.Identity() for _ in range(2)
        )

    def forward(self, x: Tensor, turns: Tensor | None) -> Tensor:
        x = for_matmul(x)
        query, key, value = (
            project(x).unflatten(-1, (-1, self.head_size)) for project in (self.query, self.key, self.value)
        )
        query, key = self.query_norm(query.float()), self.key_norm(key.float())
        if turns is not None:
            query, key = _rotate(query, turns), _rotate(key, turns)
        output: Tensor = self.out(self.mix(query, key, value).flatten(-2))
        return output


def _by_head(kernel: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    return kernel(*(each.transpose(1, 2) for each in parts)).transpose(1, 2)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.device.type != "cpu":
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    # The CPU's kernel is slower in bfloat16 than in fp32, even where matrix products gain.
    with torch.autocast("cpu", enabled=False):
        return functional.scaled_dot_product_attention(query, key, value.float(), is_causal=True)


def _plain_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    shape = value.shape
    query, key, value = (
        each.to(value.dtype, memory_format=torch.contiguous_format).flatten(0, 1) for each in (query, key, value)
    )
    future = value.new_full((shape[-2], shape[-2]), -math.inf).triu(1)
    scores = torch.baddbmm(future, query, key.mT, alpha=shape[-1] ** -0.5)
    return (scores.softmax(-1) @ value).view(shape)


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


class Block(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.pre_norm = architecture.pre_norm
        self.attention_norm, self.mlp_norm = _norm(architecture), _norm(architecture)
        self.attention, self.mlp = Attention(architecture), Mlp(architecture)

    def forward(self, x: Tensor, turns: Tensor | None) -> Tensor:
        if self.pre_norm:
            x = x + self.attention(self.attention_norm(x), turns)
            output: Tensor = x + self.mlp(self.mlp_norm(x))
        else:
            x = self.attention_norm(x + self.attention(x, turns))
            output = self.mlp_norm(x + self.mlp(x))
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
        else:
            turns = _turns(positions, architecture.width // architecture.heads)
        x = x * math.sqrt(architecture.width)
        for block in self.blocks:
            x = block(x, turns)
        output: Tensor = self.head(self.norm(x), targets)
        if targets is not None and reduction == "mean":
            output = output / (targets >= 0).sum()
        return output
