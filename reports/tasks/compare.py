"""Fine-tuning, images and a user's own model, beside the default recipes. About three hours; it resumes.

python -m reports.tasks.compare --data ../shared/data
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from autotune import Recipe
from reports.live.runs import machine
from reports.tasks.defaults import MODELS, REGRESSION

ROOT, RESULTS = Path(__file__).parents[2], Path(__file__).with_name("results.json")
FASHION = "/usr/share/datasets/fashion-mnist"
SEEDS = (0, 1, 2)


class Job(NamedTuple):
    title: str
    seconds: int
    data: str
    options: tuple[str, ...]
    target: str = "ahead of the default"


JOBS = {
    "regression": Job("A user's regression model", 120, FASHION, ("--task", REGRESSION)),
    "fashion": Job("Fashion-MNIST", 300, FASHION, ("--task", "image"), "0.92"),
    "banking77": Job("distilbert on banking77", 600, "finetune/banking77", ("--task", "classify")),
    "dolly": Job("distilgpt2 on dolly", 600, "finetune/dolly", ("--task", "finetune")),
}


def kept() -> dict[str, Any]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def pair(name: str, seed: int, data: Path) -> dict[str, Any]:
    """Ours, from an empty data cache; then the default, whose training ends when ours could have."""
    job, path = JOBS[name], str(data.absolute() / JOBS[name].data)
    model = ("--model", MODELS[name]) if name in MODELS else ()
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"AUTOTUNE_CACHE": f"{folder}/cache"}
        command = ["autotune", "--budget", f"{job.seconds}s", "--data", path, "--seed", str(seed), *job.options, *model]
        began = time.monotonic()
        ours = json.loads(
            subprocess.check_output(
                [sys.executable, "-m", *command, "--out", "run", "--json"], cwd=folder, env=environment
            )
        )
        wall, recipe = time.monotonic() - began, Recipe.load(f"{folder}/run")
        seconds = job.seconds - ours["budget"]["phases"]["scoring"]
        command = ["reports.tasks.defaults", name, path, str(seconds), str(seed), f"{folder}/run"]
        printed = subprocess.check_output([sys.executable, "-m", *command], cwd=ROOT, env=environment)
    return {
        "machine": machine(),
        "wall": round(wall, 1),
        **{key: ours[key] for key in ("metric", "trials", "forecast", "untouched", "validation", "test", "tokens")},
        "phases": {phase: round(each, 1) for phase, each in ours["budget"]["phases"].items()},
        "recipe": {
            "params": recipe.model.params,
            "batch": recipe.batch_tokens,
            "lr": recipe.lr,
            "techniques": " ".join(each.name for each in recipe.stack.techniques if not each.always),
            **recipe.parameters,
        },
        "default": json.loads(printed.splitlines()[-1]),
    }


def write_up(runs: dict[str, Any]) -> str:
    means, rows = [], []
    for name, job in JOBS.items():
        done = {seed: runs[f"{name} {seed}"] for seed in SEEDS if f"{name} {seed}" in runs}
        scores = "not measured | | "
        if done:
            ours = statistics.fmean(run["test"] for run in done.values())
            default = statistics.fmean(run["default"]["test"] for run in done.values())
            scores = f"{next(iter(done.values()))['metric'].replace('_', ' ')} | {ours:.4g} | {default:.4g}"
        means.append(f"| {job.title} | {job.seconds // 60} | {len(done)} of {len(SEEDS)} | {scores} | {job.target} |")
        for seed, run in done.items():
            forecast = run["forecast"]
            foreseen = "{value:.4g} ({low:.4g} to {high:.4g})".format(**forecast) if forecast["value"] else "none"
            rows.append(
                f"| {name} | {seed} | {run['wall']} | {run['trials']} | {foreseen} | {run['validation']:.4g} | "
                f"{run['test']:.4g} | {run['default']['test']:.4g} |"
            )
    machines = " and on ".join(sorted({run["machine"] for run in runs.values()}))
    lines = [
        "# Other tasks against their default recipes",
        "",
        f"Measured by `python -m reports.tasks.compare` on {machines}.",
        "Both sides get the same total time, start-up and scoring included. For the fine-tuning jobs the default is",
        "transformers' Trainer as it comes, with the loss on responses only and its linear decay fitted to the time.",
        "For the others it is AdamW at 1e-3 with cosine decay and batches of 128, in a plain loop, on the model that",
        "autotune chose. [regression.py](regression.py) is the user's task. Scores are on the test split.",
        "",
        "| Job | Minutes | Seeds | Metric | autotune | Default | Target |",
        "|---|---|---|---|---|---|---|",
        *means,
        "",
        "| Job | Seed | Seconds | Trials | Forecast | Validation | Test | Default's test |",
        "|---|---|---|---|---|---|---|---|",
        *rows,
        "",
        "Data: Fashion-MNIST by Xiao, Rasul and Vollgraf (Zalando); banking77 by Casanueva et al. (PolyAI);",
        "a sample of databricks-dolly-15k, written by Databricks employees.",
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", nargs="*", type=int, default=SEEDS)
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for name in arguments.jobs:
            if f"{name} {seed}" not in kept():
                result = pair(name, seed, arguments.data)
                RESULTS.write_text(json.dumps(kept() | {f"{name} {seed}": result}, indent=1, sort_keys=True) + "\n")
            Path(__file__).with_name("results.md").write_text(write_up(kept()))


if __name__ == "__main__":
    main()
