"""Real runs of the command, timed from outside and kept in runs.json so that a benchmark can resume."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from autotune import Recipe
from autotune.journal.file import json_lines
from autotune.journal.records import RecipeRecord
from reports.pages import read_rows, write_rows

RESULTS = Path(__file__).with_name("runs.json")


@dataclass(frozen=True)
class Cell:
    corpus: str
    seconds: int
    seed: int = 0
    options: tuple[str, ...] = ()
    busy: bool = False
    """A process that spins on one core starts halfway through."""
    program: tuple[str, ...] = ("-m", "autotune")

    @property
    def name(self) -> str:
        return " ".join([self.corpus, f"{self.seconds}s", f"seed {self.seed}", *self.options, *["busy"] * self.busy])


def machine() -> str:
    cpu = dict(re.findall(r"^(.+?)\t+: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    # A virtual machine gives one name to generations that differ threefold in speed.
    known = {"model name", "cpu family", "model"} <= cpu.keys()
    chip = f"{cpu['model name']} (family {cpu['cpu family']}, model {cpu['model']})" if known else platform.machine()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "deepspeed", "ray", "optuna"))
    return f"{os.cpu_count()} virtual cores of {chip}, no GPU; {libraries}"


def kept() -> dict[str, Any]:
    return read_rows(RESULTS)


def measured(cell: Cell, data: Path) -> dict[str, Any]:
    if cell.name not in kept():
        result = run(cell, data)
        write_rows(RESULTS, kept() | {cell.name: result})
        print(cell.name, result, flush=True)
    row: dict[str, Any] = kept()[cell.name]
    return row


def run(cell: Cell, data: Path) -> dict[str, Any]:
    """Every run starts from an empty data cache, so it pays for its own tokenising."""
    corpus = ["--data", str(data.absolute() / "text/books")] if cell.corpus == "books" else []
    command = [sys.executable, *cell.program, "--budget", f"{cell.seconds}s", "--seed", str(cell.seed), *corpus]
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        process = subprocess.Popen(
            [*command, *cell.options, "--out", "run", "--json", "--quiet"],
            cwd=folder,
            env=os.environ | {"AUTOTUNE_CACHE": f"{folder}/cache", "PYTHONPATH": os.pathsep.join(sys.path)},
            stdout=subprocess.PIPE,
        )
        children, output = _follow(process, cell)
        wall = time.monotonic() - began
        result = json.loads(output)
        events = json_lines(Path(folder, "run/journal.jsonl").read_bytes())
        recipe = Path(folder, "run/recipe.yaml")
        return {
            "wall": round(wall, 2),
            "left_behind": sum(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in children),
            **{
                key: result.get(key)
                for key in ("status", "error", "trials", "forecast", "validation", "test", "tokens")
            },
            "total": result["budget"]["total"],
            "phases": {name: round(seconds, 1) for name, seconds in result["budget"]["phases"].items()},
            "gap": _gaps(events),
            "recipe": _chosen(recipe) if recipe.exists() else None,
        }


def _follow(process: "subprocess.Popen[bytes]", cell: Cell) -> tuple[list[psutil.Process], bytes]:
    try:
        return [], process.communicate(timeout=cell.seconds / 2)[0]
    except subprocess.TimeoutExpired:
        children = psutil.Process(process.pid).children(recursive=True)
    spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"]) if cell.busy else None
    try:
        return children, process.communicate()[0]
    finally:
        if spinner:
            spinner.kill()
            spinner.wait()


def _chosen(path: Path) -> dict[str, Any]:
    recipe = Recipe.load(path)
    numbers = {name: getattr(recipe, name) for name in ("tokens", "seq_len", "batch_tokens", "lr")}
    techniques = " ".join(each.name for each in recipe.stack.techniques if not each.always)
    described = {"techniques": techniques, "layout": recipe.layout.describe()}
    return {"params": recipe.model.params, **numbers, **described, "settings": RecipeRecord.of(recipe).settings}


def _gaps(events: list[dict[str, Any]]) -> dict[str, float] | None:
    """Seconds from one trial's last scored batch to the next one's first step on the same worker."""
    freed_at: list[float] = []
    since, gaps = {}, []
    for event in events:
        if event.get("name", "").startswith("trial-"):
            if event["event"] == "reserved" and freed_at:
                ranks = event["recipe"]["layout"]["dp"]
                since[event["name"]], freed_at = freed_at[:ranks][-1], freed_at[ranks:]
            elif event["event"] == "settled":
                freed_at.append(event["at"])
                if event["name"] in since and event["status"] == "finished":
                    gaps.append(event["at"] - since[event["name"]] - event["seconds"] + event["setup_seconds"])
    if not gaps:
        return None
    return {"median": round(statistics.median(gaps), 3), "longest": round(max(gaps), 3), "count": len(gaps)}
