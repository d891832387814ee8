"""Changes to training batches, made on the device.

A batch is (images, labels), and the images are bytes, shaped (images, rows, columns, channels).
"""

from typing import Any

from autotune.techniques.base import Technique, parameter


class Augmentation(Technique):
    family, needs = "augmentation", ("trainer", "images")


class Flip(Augmentation):
    """Mirror half the images left to right. It helps with photographs, and is wrong for digits and writing."""

    name, effect, spread = "flip", 0.0, 0.02

    def augment(self, batch: tuple[Any, ...]) -> tuple[Any, ...]:
        import torch

        images, *rest = batch
        mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
        return torch.where(mirrored, images.flip(2), images), *rest


class Shift(Augmentation):
    """Crop each image at a random offset, of up to a fraction of its side. Its edges fill the gap."""

    name, effect, spread = "shift", 0.0, 0.02
    fraction: float = parameter(0.05, 0.001, 0.5)

    def augment(self, batch: tuple[Any, ...]) -> tuple[Any, ...]:
        import torch

        images, *rest = batch
        count, device = len(images), images.device

        def moved(length: int) -> torch.Tensor:
            most = max(1, round(self.fraction * length))
            offsets = torch.randint(-most, most + 1, (count, 1), device=device)
            return (torch.arange(length, device=device) + offsets).clamp(0, length - 1)

        each = torch.arange(count, device=device)[:, None, None]
        return images[each, moved(images.size(1))[:, :, None], moved(images.size(2))[:, None, :]], *rest


class Cutout(Augmentation):
    """Grey out a random rectangle of each image, a fraction of its side across. It pays only over many epochs."""

    name, effect, spread = "cutout", 0.015, 0.015
    fraction: float = parameter(0.3, 0.001, 0.9)

    def augment(self, batch: tuple[Any, ...]) -> tuple[Any, ...]:
        import torch

        images, *rest = batch

        def covered(length: int) -> torch.Tensor:
            across = max(1, round(self.fraction * length))
            starts = torch.randint(length, (len(images), 1), device=images.device) - across // 2
            places = torch.arange(length, device=images.device) - starts
            return (places >= 0) & (places < across)

        hidden = covered(images.size(1))[:, :, None, None] & covered(images.size(2))[:, None, :, None]
        return images.masked_fill(hidden, 128), *rest


class LabelSmoothing(Augmentation):
    """Spread a share of each label over all the classes, so that the model is never pushed to be certain."""

    name, effect, spread = "label_smoothing", -0.005, 0.01
    share: float = parameter(0.1, 0.0, 0.9)

    def augment(self, batch: tuple[Any, ...]) -> tuple[Any, ...]:
        return *batch, self.share
