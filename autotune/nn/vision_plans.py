"""The two image models' shapes and their arithmetic. Needs no torch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from autotune.nn.footprint import Footprint

_LONGEST_AFTER_STEM = 56
_LONGEST_AT_HEAD = 4
_LONGEST_ALIGNED = 48


class Frame(NamedTuple):
    """What goes in and comes out."""

    rows: int
    columns: int
    channels: int
    classes: int

    @property
    def side(self) -> int:
        return max(self.rows, self.columns)


class Convolution(NamedTuple):
    """It halves the picture by pooling; or keeps its size, and is added to its own input."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    pools: bool
    positions: int
    """Before pooling."""


@dataclass(frozen=True)
class ConvPlan:
    frame: Frame
    width: int
    """The stem's channels. Each stage doubles them."""
    blocks: int
    """Residual convolutions in each stage."""

    @property
    def stride(self) -> int:
        return math.ceil(self.frame.side / _LONGEST_AFTER_STEM)

    @property
    def stages(self) -> int:
        return max(2, math.ceil(math.log2(self.frame.side / (2 * self.stride * _LONGEST_AT_HEAD))))

    def _positions(self, halvings: int) -> int:
        return math.prod(math.ceil(length / (self.stride << halvings)) for length in self.frame[:2])

    @property
    def convolutions(self) -> list[Convolution]:
        found = [
            Convolution(self.frame.channels, self.width, 2 * self.stride + 1, self.stride, True, self._positions(0))
        ]
        for stage in range(1, self.stages + 1):
            channels = self.width << stage
            found.append(Convolution(channels // 2, channels, 3, 1, True, self._positions(stage)))
            found += [Convolution(channels, channels, 3, 1, False, self._positions(stage + 1))] * self.blocks
        return found

    @property
    def head_positions(self) -> int:
        """In thumbnails the subject is centred, so place is a clue. Larger pictures are averaged over."""
        return self._positions(self.stages + 1) if self.frame.side <= _LONGEST_ALIGNED else 1

    @property
    def head_inputs(self) -> int:
        return self.head_positions * (self.width << self.stages)

    def footprint(self) -> Footprint:
        layers = self.convolutions
        matrices = tuple((each.outputs, each.inputs * each.kernel**2) for each in layers)
        flops = [2 * math.prod(shape) * each.positions for shape, each in zip(matrices, layers, strict=True)]
        head = self.head_inputs * self.frame.classes
        weights = sum(rows * (columns + 2) for rows, columns in matrices) + head + self.frame.classes
        forward = sum(flops) + 2 * head
        activations = sum(each.outputs * each.positions for each in layers)
        return Footprint(
            seq_len=1,
            weights=weights,
            trained_weights=weights,
            forward_flops=forward,
            training_flops=3 * forward - flops[0],  # pixels need no gradient
            layers=math.ceil(len(layers) / 3),
            activations=activations / 8,  # a transformer's block passes over about this many times its stream
            activation_bytes=16 * activations + 12 * math.prod(self.frame[:3]),
            logits=self.frame.classes,
            matrices=matrices,
        )


@dataclass(frozen=True)
class VitPlan:
    frame: Frame
    width: int
    blocks: int

    @property
    def patch(self) -> int:
        """4 pixels at 32, and 16 at 224."""
        return max(min(4, math.ceil(self.frame.side / 4)), math.ceil(self.frame.side / 14))

    @property
    def patches(self) -> int:
        return math.prod(math.ceil(length / self.patch) for length in self.frame[:2])

    @property
    def heads(self) -> int:
        return max(2, self.width // (32 if self.width < 256 else 64))

    def footprint(self) -> Footprint:
        width, patches, classes = self.width, self.patches, self.frame.classes
        embedding = (width, self.patch**2 * self.frame.channels)
        block = ((3 * width, width), (width, width), (4 * width, width), (width, 4 * width))
        matrices = (embedding, *block * self.blocks)
        products = sum(map(math.prod, matrices))
        norms = 2 * width * (2 * self.blocks + 1)
        weights = products + patches * width + norms + (width + 1) * classes
        attention = 4 * self.blocks * patches**2 * width
        forward = 2 * patches * products + attention + 2 * width * classes
        activations = self.blocks * patches * width
        return Footprint(
            seq_len=1,
            weights=weights,
            trained_weights=weights,
            forward_flops=forward,
            training_flops=3 * forward - 2 * patches * math.prod(embedding),
            layers=self.blocks,
            activations=activations,
            activation_bytes=80 * activations + 12 * math.prod(self.frame[:3]),
            attention_flops=3 * attention,
            logits=classes,
            matrices=matrices,
        )


Plan = ConvPlan | VitPlan

PLANS: dict[str, type[Plan]] = {"convnet": ConvPlan, "vit": VitPlan}

DIALS = {
    "convnet": {
        1: (6, 8, 12, 16, 20, 24, 32),
        2: (32, 40),
        3: (48, 64, 80),
        4: (96, 128),
        6: (144, 192, 256),
        8: (320, 448),
    },
    "vit": {
        2: (16, 24, 32),
        3: (32, 48),
        4: (56, 64, 96),
        6: (96, 128),
        8: (160, 192),
        12: (192, 256, 320, 448, 576, 768),
        16: (896,),
        24: (1024, 1280),
    },
}
"""For each model and number of blocks, the widths on the dial."""
