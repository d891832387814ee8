"""An MLP that predicts the next byte of novels, configured by Hydra. It cannot resume."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import hydra
import torch
from hydra.core.config_store import ConfigStore
from torch import nn

CONTEXT, HELD_OUT = 8, 20_000


@dataclass
class Optimizer:
    lr: float = 1e-3
    weight_decay: float = 0.01


@dataclass
class Config:
    data: str = "books"
    width: int = 256
    activation: str = "ReLU"
    batch_size: int = 128
    steps: int = 6000
    seed: int = 0
    optimizer: Optimizer = field(default_factory=Optimizer)


ConfigStore.instance().store("config", Config)


@hydra.main(version_base=None, config_name="config")
def main(config):
    torch.manual_seed(config.seed)
    text = bytearray().join(path.read_bytes() for path in sorted(Path(config.data).glob("*.txt")))
    windows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
    training, validation = windows[:-1_000_000], windows[-1_000_000 :: 1_000_000 // HELD_OUT].long()
    hidden = nn.Linear(16 * CONTEXT, config.width), getattr(nn, config.activation)(), nn.Linear(config.width, 256)
    model = nn.Sequential(nn.Embedding(256, 16), nn.Flatten(), *hidden)
    optimizer = torch.optim.AdamW(model.parameters(), **config.optimizer)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.steps)
    for step in range(1, config.steps + 1):
        batch = training[torch.randint(len(training), [config.batch_size])].long()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1]).backward()
        optimizer.step()
        schedule.step()
        if step % 1000 == 0 or step == config.steps:
            with torch.no_grad():
                loss = nn.functional.cross_entropy(model(validation[:, :-1]), validation[:, -1])
            logging.info("step %d val/loss=%.4f", step, loss)
    torch.save(model.state_dict(), Path(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir, "model.pt"))


if __name__ == "__main__":
    main()
