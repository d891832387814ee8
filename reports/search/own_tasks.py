"""Four models of different kinds, written as a user would write them."""

import gzip
from pathlib import Path

import torch
from torch import nn

import autotune


def _images(folder):
    packed = (Path(folder) / "train-images-idx3-ubyte.gz").read_bytes()
    return torch.frombuffer(bytearray(gzip.decompress(packed)), dtype=torch.uint8, offset=16).view(-1, 1, 28, 28) / 255


class Inpainter(autotune.Task):
    """A convnet that fills in the middle of a Fashion-MNIST image."""

    metric = "mse"
    sizes = (8, 16, 32, 64)

    def data(self, paths):
        images = _images(paths[0])
        middles = images[..., 7:21, 7:21].clone()
        images[..., 7:21, 7:21] = 0
        return images, middles

    def model(self, size):
        layers = [nn.Conv2d(1, size, 4, 2, 1), nn.ReLU(), nn.Conv2d(size, 2 * size, 4, 2, 1), nn.ReLU()]
        layers += [each for _ in range(3) for each in (nn.Conv2d(2 * size, 2 * size, 3, padding=1), nn.ReLU())]
        return nn.Sequential(*layers, nn.ConvTranspose2d(2 * size, 1, 4, 2, 1))

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])


class Autoencoder(autotune.Task):
    """An MLP that passes a Fashion-MNIST image through 32 numbers."""

    metric = "mse"
    sizes = (64, 128, 256, 512)

    def data(self, paths):
        return (_images(paths[0]).view(-1, 784),)

    def model(self, size):
        widths = [784, size, size, 32, size, size]
        layers = [each for at in range(5) for each in (nn.Linear(*widths[at : at + 2]), nn.GELU())]
        return nn.Sequential(*layers, nn.Linear(size, 784))

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[0])


class _Reader(nn.Module):
    def __init__(self, width, length, symbols):
        super().__init__()
        self.symbols, self.places = nn.Embedding(symbols, width), nn.Embedding(length, width)
        block = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, symbols)

    def forward(self, symbols):
        return self.head(self.blocks(self.symbols(symbols) + self.places.weight)[:, -1])


class ModularSum(autotune.Task):
    """A transformer that adds two of six digits, modulo 23. Its loss stays flat before it falls."""

    metric = "cross_entropy"
    sizes = (32, 64, 128)

    def data(self):
        digits = torch.randint(23, (200_000, 6))
        sums = digits[:, [1, 4]].sum(1) % 23
        return digits, torch.where(torch.rand(len(sums)) < 0.05, torch.randint_like(sums, 23), sums)

    def model(self, size):
        return _Reader(size, 6, 23)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


class _Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bytes, self.head = nn.Embedding(256, 32), nn.Linear(width, 256)
        self.gru = nn.GRU(32, width, batch_first=True)

    def forward(self, text):
        return self.head(self.gru(self.bytes(text))[0])


class NextByte(autotune.Task):
    """A GRU that predicts the bytes of novels."""

    metric = "cross_entropy"
    sizes = (64, 128, 256, 512)

    def data(self, paths):
        text = b"".join(path.read_bytes() for path in sorted(Path(paths[0]).glob("*.txt")))
        return (torch.frombuffer(bytearray(text[: 33 * 300_000]), dtype=torch.uint8).view(-1, 33),)

    def model(self, size):
        return _Recurrent(size)

    def loss(self, model, batch):
        text = batch[0].long()
        return nn.functional.cross_entropy(model(text[:, :-1]).transpose(1, 2), text[:, 1:])
