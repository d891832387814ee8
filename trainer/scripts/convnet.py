"""A small convnet on Fashion-MNIST, with argparse and a plain loop. It goes on from a checkpoint that it finds."""

import argparse
import gzip
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--momentum", type=float, default=0.9)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--dropout", type=float, default=0.25)
parser.add_argument("--gamma", type=float, default=0.7, help="the rate's decay after each epoch")
parser.add_argument("--epochs", type=int, default=14)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--save", type=Path, default=Path())
options = parser.parse_args()


def read(name: str, header: int) -> torch.Tensor:
    content = bytearray(gzip.decompress((options.data / name).read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header)


images = read("train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)[:16_000] / 128 - 0.5
labels = read("train-labels-idx1-ubyte.gz", 8)[:16_000].long()
training, validation = torch.arange(12_000), slice(12_000, None)

torch.manual_seed(options.seed)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(options.dropout), nn.Linear(128, 10)),
)
optimizer = torch.optim.SGD(model.parameters(), options.lr, options.momentum)
checkpoint, done = options.save / "checkpoint.pt", 0
if checkpoint.exists():
    done, weights, moments = torch.load(checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)

for epoch in range(done, options.epochs):
    torch.manual_seed(1000 * options.seed + epoch)
    optimizer.param_groups[0]["lr"] = options.lr * options.gamma**epoch
    model.train()
    for batch in training[torch.randperm(len(training))].split(options.batch_size):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    with torch.no_grad():
        right = (model.eval()(images[validation]).argmax(1) == labels[validation]).float().mean()
    torch.save((epoch + 1, model.state_dict(), optimizer.state_dict()), checkpoint)
    print(f"Epoch {epoch + 1}, accuracy: {right:.4f}")
