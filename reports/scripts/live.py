"""Tunes three real scripts, with autotune and with Optuna, and runs them with their defaults.

    python -m reports.scripts.live --data ../shared/data

Each run is kept in live.json and skipped the next time. The machine must be idle. It needs `pip install hydra-core`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import Any

import optuna

from autotune.journal.file import read_state
from autotune.script.command import fill
from autotune.script.output import OutputReader
from autotune.search.studies.distributions import distribution_of
from autotune.space.script_space import read_script_space
from reports.live.runs import machine
from reports.pages import read_rows, write_page, write_rows
from reports.scripts.suite import SCRIPTS, Script

RESULTS = Path(__file__).with_name("live.json")
SECONDS, RIVALS_FACTOR, CORES = 120, 1.5, 2
# It notes when the script starts and ends, as seen from outside autotune. The first is the clock's file.
_TIMED = ("sh", "-c", 'echo start $(date +%s.%N) >>"$0"; "$@"; s=$?; echo end $(date +%s.%N) >>"$0"; exit $s')


def readings(script: Script, command: list[str], threads: int) -> Iterator[float]:
    """Closing the generator kills the script."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}
    output, reader = (
        {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True},
        OutputReader([script.metric]),
    )
    with subprocess.Popen(command, env=environment, **output) as process:
        try:
            yield from (value for line in process.stdout for _, value in reader.read(line))
        finally:
            process.kill()


def defaults(script: Script, data: Path, seed: int, folder: Path) -> dict[str, Any]:
    began, command = time.monotonic(), fill(script.command(data, False), script.whole | {"seed": seed, "out": folder})
    *_, score = readings(script, command, 1)
    return {"score": score, "wall": round(time.monotonic() - began, 1)}


def with_optuna(script: Script, data: Path, seed: int, folder: Path) -> dict[str, Any]:
    """Its score is the best reading of any trial, finished or not, which can only flatter it."""
    space = {name: distribution_of(each) for name, each in read_script_space(script.space).searched.items()}
    end, scores = time.monotonic() + RIVALS_FACTOR * SECONDS, []

    def objective(trial: optuna.Trial) -> float:
        (out := folder / str(trial.number)).mkdir()
        settings = {name: trial._suggest(name, each) for name, each in space.items()}
        command, value = fill(script.command(data), settings | script.whole | {"seed": seed, "out": out}), float("nan")
        for step, value in enumerate(readings(script, command, 1), 1):
            scores.extend([value] if time.monotonic() < end and value == value else [])
            trial.report(value, step)
            if time.monotonic() > end or trial.should_prune():
                raise optuna.TrialPruned
        return value

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        direction="maximize" if script.maximizes else "minimize",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.SuccessiveHalvingPruner(1, 3),
    )
    study.optimize(objective, timeout=RIVALS_FACTOR * SECONDS, n_jobs=CORES)
    return {"score": (max if script.maximizes else min)(scores), "trials": len(study.trials)}


def with_autotune(script: Script, data: Path, seed: int, folder: Path) -> dict[str, Any]:
    if not isinstance(space := script.space, Path):
        (space := folder / "space.yaml").write_text(json.dumps(script.space))
    options = ["--budget", f"{SECONDS}s", "--space", space, "--length", script.length, "--seed", seed, "--cpus", CORES]
    options += ["--maximize" if script.maximizes else "--minimize", script.metric, "--out", folder / "run", "--quiet"]
    command = [sys.executable, "-m", "autotune", *options, "--", *_TIMED, folder / "clock", *script.command(data)]
    began = time.monotonic()
    subprocess.run([*map(str, command)], check=True, stdout=subprocess.DEVNULL)
    wall, state = time.monotonic() - began, read_state(folder / "run")
    return {
        "score": state.best_call.score,
        "length": state.best_call.length,
        "trials": len(state.calls.trials),
        "wall": round(wall, 1),
        "gaps": [round(each, 2) for each in gaps((folder / "clock").read_text())],
    }


def gaps(clock: str) -> Iterator[float]:
    """From a script's exit to the next start. A start with no exit before it follows a script that was stopped."""
    ends: list[float] = []
    for kind, at in map(str.split, clock.splitlines()):
        if kind == "end":
            ends.append(float(at))
        elif ends:
            yield float(at) - ends.pop(0)


CONTENDERS: dict[str, Callable[..., dict[str, Any]]] = {
    "defaults": defaults,
    "optuna": with_optuna,
    "autotune": with_autotune,
}


def page(rows: Mapping[str, Any]) -> Iterator[str]:
    def runs(script: str, contender: str) -> list[dict[str, Any]]:
        return [row for name, row in rows.items() if name.startswith(f"{script}, {contender},")]

    def scores(script: str, contender: str) -> str:
        found = [each["score"] for each in runs(script, contender)]
        return f"**{fmean(found):.4f}** ({', '.join(f'{each:.4f}' for each in found)})" if found else "not measured"

    yield f"""# The search of scripts, live

    python -m reports.scripts.live --data ../shared/data

Everything is measured, on {rows["machine"]}.
autotune has {SECONDS} s for its whole command. Optuna has TPE, successive halving and {RIVALS_FACTOR * SECONDS:g} s
after its start-up, and is credited with the best reading of any trial, finished or not. Both run two trials at a time
on a core each, in the same space, which lacks the defaults. A cell has the mean validation score, and each seed's.
The data is Zalando's Fashion-MNIST, PolyAI's banking77 and novels from Project Gutenberg.

| Script | Metric | A run with its defaults | Its defaults | Optuna | autotune |
| --- | --- | --- | --- | --- | --- |"""
    for name, script in SCRIPTS.items():
        seconds = f"{fmean(each['wall'] for each in plain):.0f} s" if (plain := runs(name, "defaults")) else ""
        cells = " | ".join(scores(name, each) for each in CONTENDERS)
        yield f"| `{name}`: {script.about} | {script.metric} | {seconds} | {cells} |"
    if ours := [row for name in SCRIPTS for row in runs(name, "autotune")]:
        between = sorted(gap for row in ours for gap in row["gaps"])
        late, quick = sum(each["wall"] > SECONDS for each in ours), sum(each < 0.5 for each in between)
        yield f"""
Of autotune's {len(ours)} runs, {late or "none"} ended late. From one script's exit to the next one's start took
{median(between):.2f} s at the median and {between[-1]:.2f} s at most, and {quick} of {len(between)} such gaps were
under the target of 0.5 s. A gap includes any time for which the search chose to leave a core idle."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds text/ and finetune/")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments = parser.parse_args()
    for seed, script, contender in product(arguments.seeds, arguments.scripts, arguments.contenders):
        if (name := f"{script}, {contender}, seed {seed}") not in read_rows(RESULTS):
            with tempfile.TemporaryDirectory() as folder:
                row = CONTENDERS[contender](SCRIPTS[script], arguments.data, seed, Path(folder))
            write_rows(RESULTS, read_rows(RESULTS) | {name: row, "machine": machine()})
            print(name, row, flush=True)
    write_page(RESULTS.with_suffix(".md"), page(read_rows(RESULTS)))


if __name__ == "__main__":
    main()
