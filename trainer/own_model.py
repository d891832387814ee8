"""A model of your own: a small network that learns a noisy function of ten numbers.

autotune --budget 2m --task trainer/own_model.py:task
"""

import torch
from torch import nn

import autotune


class Regression(autotune.Task):
    metric = "rmse"
    sizes = (16, 32, 64, 128, 256)
    parameters = {"layers": [2, 3, 4], "dropout": {"low": 0, "high": 0.2, "default": 0}}  # noqa: RUF012

    def data(self):
        x = torch.rand(200_000, 10)
        y = 10 * torch.sin(torch.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
        return x, (y + 0.1 * torch.randn(len(y)) - 14) / 5

    def model(self, size, layers, dropout):
        hidden = [each for _ in range(layers - 1) for each in (nn.Dropout(dropout), nn.Linear(size, size), nn.SiLU())]
        return nn.Sequential(nn.Linear(10, size), nn.SiLU(), *hidden, nn.Linear(size, 1), nn.Flatten(0))

    def loss(self, model, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(model(inputs), targets)

    def score(self, outputs, targets):
        return (outputs - targets).square().mean().sqrt()


task = Regression()
