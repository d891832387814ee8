"""A vision transformer with learnt positions, averaged over its patches."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from autotune.nn.vision_plans import VitPlan


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        for last in (self.merge, self.down):
            nn.init.zeros_(last.weight)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.project(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        x = x + self.merge(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        output: Tensor = x + self.down(functional.gelu(self.up(self.mlp_norm(x))))
        return output


class VisionTransformer(nn.Module):
    """From (images, rows, columns, channels) to the features that the head reads."""

    def __init__(self, plan: VitPlan) -> None:
        super().__init__()
        self.patch, self.features = plan.patch, plan.width
        self.embedding = nn.Linear(plan.patch**2 * plan.frame.channels, plan.width, bias=False)
        self.positions = nn.Parameter(0.2 * torch.randn(1, plan.patches, plan.width))
        self.blocks = nn.Sequential(*(Block(plan.width, plan.heads) for _ in range(plan.blocks)))
        self.norm = nn.LayerNorm(plan.width)

    def forward(self, images: Tensor) -> Tensor:
        patch = self.patch
        padded = functional.pad(images, (0, 0, 0, -images.size(2) % patch, 0, -images.size(1) % patch))
        patches = padded.unfold(1, patch, patch).unfold(2, patch, patch).flatten(3).flatten(1, 2)
        x: Tensor = self.norm(self.blocks(self.embedding(patches) + self.positions))
        return x.mean(1)
