"""Three scripts that are written in the usual ways, each with the space that a user might give it."""

import shlex
import sys
from pathlib import Path
from typing import Any, NamedTuple

from autotune.script.goal import Length

_HERE = Path(__file__).parent
_CONVNET = _HERE.parents[1] / "trainer/scripts/convnet"


class Script(NamedTuple):
    about: str
    path: Path
    fixed: str
    """The arguments that it has with its defaults too. `DATA` stands for the folder of the benchmarks' data."""
    searched: str
    space: Any
    length: str
    metric: str
    maximizes: bool

    def command(self, data: Path, is_tuned: bool = True) -> list[str]:
        words = shlex.split(f"{self.fixed} {self.searched * is_tuned}")
        return [sys.executable, str(self.path), *(each.replace("DATA", str(data.absolute())) for each in words)]

    @property
    def whole(self) -> dict[str, int | float]:
        return {(length := Length.parse(self.length)).name: length.full}


SCRIPTS = {
    "convnet": Script(
        "argparse, and it resumes",
        _CONVNET.with_suffix(".py"),
        "--epochs {epochs} --seed {seed} --save {out}",
        "--lr {lr} --momentum {momentum} --batch-size {batch_size} --dropout {dropout} --gamma {gamma}",
        _CONVNET.with_suffix(".yaml"),
        "epochs=14",
        "accuracy",
        True,
    ),
    "intents": Script(
        "transformers' Trainer",
        _HERE / "intents.py",
        "--data DATA/finetune/banking77/train.csv --num_train_epochs {epochs} --seed {seed} --output_dir {out} "
        "--eval_strategy epoch --save_strategy no --per_device_eval_batch_size 500",
        "--learning_rate {lr} --per_device_train_batch_size {batch_size} --weight_decay {decay} --dropout {dropout}",
        {
            "lr": {"low": 1e-5, "high": 3e-2},
            "batch_size": [8, 16, 32, 64, 128],
            "decay": {"low": 1e-3, "high": 1.0},
            "dropout": {"low": 0.0, "high": 0.5},
        },
        "epochs=6",
        "eval_accuracy",
        True,
    ),
    "characters": Script(
        "Hydra",
        _HERE / "characters.py",
        "data=DATA/text/books steps={steps} seed={seed} hydra.run.dir={out}",
        "optimizer.lr={optimizer.lr} optimizer.weight_decay={optimizer.weight_decay} width={width} "
        "batch_size={batch_size} activation={activation}",
        {
            "optimizer": {"lr": {"low": 1e-4, "high": 0.1}, "weight_decay": {"low": 1e-4, "high": 1.0}},
            "width": {"low": 64, "high": 1024},
            "batch_size": {"low": 32, "high": 512},
            "activation": ["ReLU", "GELU", "Tanh"],
        },
        "steps=6000",
        "val/loss",
        False,
    ),
}
