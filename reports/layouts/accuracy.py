"""The cost model against published runs, and how long `plan` takes. Writes results.md. A minute or two.

python -m reports.layouts.accuracy --data ../shared/data
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from autotune.cost.constants import CONSTANTS, Constants
from autotune.cost.memory import USABLE
from reports.layouts import tables
from reports.layouts.constants import fit, fitted_tables
from reports.layouts.tables import Row
from reports.live.runs import machine
from reports.pages import write_page

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 28672,
    "vocab_size": 128256,
}


def speed_error(rows: Sequence[Row], constants: Constants | None = None) -> float:
    return statistics.median(abs(row.predicted_speed(constants) / row.tokens_per_second - 1) for row in rows)


def memory_error(rows: Sequence[Row]) -> float:
    return statistics.median(abs(row.predicted_gib / row.memory_gib - 1) for row in rows)


def picks(rows: Sequence[Row], constants: Constants | None = None, by_speed: bool = False) -> tuple[float, float, str]:
    """Over (model, GPUs): the mean share of the best speed at the first pick and the best of three; and failures."""
    groups, batch = defaultdict(list), statistics.mode(row.workloads[0].batch_tokens for row in rows)
    for row in rows:
        groups[row.model, row.hardware.count].append(row)
    first, three, failed = [], [], 0
    for group in groups.values():
        ranked = sorted(
            group, key=lambda row: -row.predicted_speed(constants) if by_speed else row.cost(batch, constants)
        )
        speeds = [row.tokens_per_second for row in ranked if row.tokens_per_second]
        first.append(speeds[0] / max(speeds))
        three.append(max(speeds[:3]) / max(speeds))
        fitting = (row for row in ranked if row.predicted_gib <= USABLE * row.hardware.memory_gib)
        failed += next(fitting).tokens_per_second is None
    return statistics.fmean(first), statistics.fmean(three), f"{failed} of {len(groups)}"


def crosses_nodes_with_both(row: Row) -> bool:
    layout = row.workloads[0].layout
    return layout.tp > 1 and layout.pp > 1 and row.hardware.count > row.hardware.per_node


def plan_seconds() -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        command = ["plan", "--budget", "30d", "--hardware", "4096xH100", "--model", folder, "--json"]
        times = []
        for _ in range(5):
            began = time.monotonic()
            subprocess.run([sys.executable, "-m", "autotune", *command], check=True, capture_output=True)
            times.append(time.monotonic() - began)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    folder = parser.parse_args().data / "layouts"
    fitted = fitted_tables(folder)
    ranked, steady = [row for row in tables.ultrascale(folder) if row.hardware.count <= 256], fitted["ultrascale"]
    without = {name: fit([rows for other, rows in fitted.items() if other != name]) for name in fitted}
    first, three, failed = picks(ranked)
    unseen_first, unseen_three, unseen_failed = picks(ranked, without["ultrascale"])
    fastest = picks(ranked, by_speed=True)
    unstalled = [row for row in ranked if (row.tokens_per_second or 0) > row.predicted_speed() / 2]
    speeds = {
        name: f"{speed_error(rows):.1%} | {speed_error(rows, without[name]):.1%}" for name, rows in fitted.items()
    }
    by_model = []
    for model in sorted({row.model for row in steady}):
        own, others = ([row for row in steady if (row.model == model) == same] for same in (True, False))
        constants = fit([others, fitted["llm_foundry"], fitted["megatron"]])
        by_model.append(f"{speed_error(own, constants):.1%} on the {model} model")
    odd, rest = ([row for row in steady if crosses_nodes_with_both(row) == both] for both in (True, False))
    usual_links = [row for row in tables.ultrascale(folder, own_links=False) if row.hardware.count <= 256]
    kept = tables.korthikanti_activations(folder).values()
    lines = [
        "# The cost model against published runs",
        "",
        "Written by `python -m reports.layouts.accuracy`. The runs were measured by their publishers, with other",
        f"trainers than this one. One set of {len(Constants._fields)} constants serves all three tables, and",
        "[constants.py](constants.py) fitted it to them. The last column is with that table left out of the fit.",
        "",
        "| Measure | Target | Result | Table left out |",
        "|---|---|---|---|",
        f"| ultrascale to 256 GPUs: first pick's share of the best speed | 95% | {first:.1%} | {unseen_first:.1%} |",
        f"| The best of three picks | 99% | {three:.1%} | {unseen_three:.1%} |",
        f"| The first pick among all rows that are predicted to fit had failed | | {failed} | {unseen_failed} |",
        f"| ultrascale to 64 GPUs: median error of speed | 20% | {speeds['ultrascale']} |",
        f"| Median error of memory, which has no fitted constant | 12% | {memory_error(steady):.1%} | |",
        f"| llm_foundry: median error of speed | 6% | {speeds['llm_foundry']} |",
        f"| megatron: median error of speed | 6% | {speeds['megatron']} |",
        f"| korthikanti, 4 runs that are in no fit | | | {speed_error(list(tables.korthikanti(folder))):.1%} |",
        "",
        "- Picks are in the order of the search's shortlist, which charges for a batch above the usual one and for",
        "  each way of splitting the model. The second charge was added with this table in view. By predicted speed",
        f"  alone, as `plan` lists layouts, the first pick reaches {fastest[0]:.1%} and the best of three",
        f"  {fastest[1]:.1%}.",
        "- The first pick loses most to runs that stalled, at under half their predicted speed, while their neighbours",
        f"  did not. With those left out, it reaches {picks(unstalled)[0]:.1%}.",
        "- [tables.py](tables.py) says which traffic each publisher's trainer overlaps, whether it splits the norms,",
        "  and how it fills a pipeline's stages.",
        f"- With one of ultrascale's models left out of the fit, the error is {' and '.join(by_model)}.",
        f"- Its {len(odd)} runs that have both tensor and pipeline parallelism on several nodes are off by",
        f"  {speed_error(odd):.0%}, and the other {len(rest)} by {speed_error(rest):.1%}. The former lose time in",
        "  every layer that grows with the tensor group and not with the work. Its cause is not recorded, so it is",
        "  not modelled.",
        "- ultrascale's links come from that cluster's own table of collectives. With the built-in H100's instead,",
        f"  the first pick reaches {picks(usual_links)[0]:.1%}.",
        "- For korthikanti's models of 22B to 1T at `tp=8`, predicted activations are",
        f"  {min(kept):.2f} to {max(kept):.2f} times the paper's. Its figures are a formula for what is kept, without",
        "  the tenth that is added here for the allocator, or the gradients of the block at work.",
        "- megatron does not give its micro-batch, so the fastest that is predicted to fit is taken.",
        "",
        f"`autotune plan` for a 70B model on 4,096 H100s takes {plan_seconds():.2f} s from start to exit (median of 5;",
        f"target: 2 s), measured on {machine()}.",
        "",
        "| Constant | Value |",
        "|---|---|",
        *(f"| `{name}` | {value:g} |" for name, value in CONSTANTS["cuda"]._asdict().items()),
        "",
        "Data: Hugging Face's Ultra-Scale Playbook; MosaicML's LLM Foundry; NVIDIA's Megatron-LM; Korthikanti et al.,",
        "by way of Calculon.",
    ]
    write_page(Path(__file__).with_name("results.md"), lines)


if __name__ == "__main__":
    main()
