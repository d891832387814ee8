"""Either image model, from bytes to classes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from autotune.nn.convnet import ConvNet
from autotune.nn.vision_plans import ConvPlan, Plan
from autotune.nn.vit import VisionTransformer

Labels = Tensor | tuple[Tensor, Tensor, Tensor]
"""Classes; or for mixed images, two classes and the share of the first."""


class ImageClassifier(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, plan: Plan, mean: Sequence[float], deviation: Sequence[float]) -> None:
        """The mean and deviation of each channel are in byte values."""
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.register_buffer("deviation", torch.tensor(deviation), persistent=False)
        self.body = ConvNet(plan) if isinstance(plan, ConvPlan) else VisionTransformer(plan)
        self.head = nn.Linear(self.body.features, plan.frame.classes)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor, labels: Labels | None = None, smoothing: float = 0.0) -> Tensor:
        """Logits for (images, rows, columns, channels) from 0 to 255; or, given labels, the mean cross-entropy."""
        logits: Tensor = self.head(self.body((images - self.mean) / self.deviation))
        if labels is None:
            return logits
        if isinstance(labels, tuple):
            first, second = (functional.one_hot(each, logits.size(-1)).float() for each in labels[:2])
            labels = second.lerp(first, labels[2][:, None])
        return functional.cross_entropy(logits.float(), labels, label_smoothing=smoothing)
