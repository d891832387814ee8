"""Predicts the lower half of a Fashion-MNIST image from its upper half."""

import gzip
from pathlib import Path

import torch
from torch import nn

import autotune


def halves(path):
    pixels = torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8, offset=16)
    return (pixels.view(-1, 2, 392) / 255).unbind(1)


class LowerHalf(autotune.Task):
    metric = "rmse"
    sizes = (32, 64, 128, 256, 512, 1024)
    parameters = {"depth": [2, 1, 3], "dropout": {"low": 0.0, "high": 0.3, "default": 0.0}}  # noqa: RUF012

    def data(self, paths):
        folder = Path(paths[0])
        return {
            "train": halves(folder / "train-images-idx3-ubyte.gz"),
            "test": halves(folder / "t10k-images-idx3-ubyte.gz"),
        }

    def model(self, size, depth, dropout):
        layers = []
        for inputs in [392] + [size] * (depth - 1):
            layers += [nn.Linear(inputs, size), nn.GELU(), nn.Dropout(dropout)]
        return nn.Sequential(*layers, nn.Linear(size, 392))

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    def score(self, outputs, targets):
        return nn.functional.mse_loss(outputs, targets).sqrt().item()


task = LowerHalf()
