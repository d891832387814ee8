"""A script whose accuracy is best at lr 0.01, and which logs its calls in its folder."""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--epochs", type=int, default=9)
parser.add_argument("--out", type=Path)
parser.add_argument("--pace", type=float, default=0.03)
parser.add_argument("--mode", default="resume", choices=["resume", "restart", "refuse", "overfit"])
parser.add_argument("--word", default="")
parser.add_argument("--child", choices=["SIG_DFL", "SIG_IGN"], help="starts one, which does this on SIGTERM")
parser.add_argument("--brake", type=Path, help="it waits after its first epoch while this file exists")
options = parser.parse_args()
state, epoch = options.out / "model.json", 0


def save(**more):
    state.write_text(json.dumps({"lr": options.lr, "epoch": epoch, "word": options.word, **more}))


def on_sigterm(*_):
    time.sleep(0.3)
    save(was_stopped=True)
    sys.exit()


signal.signal(signal.SIGTERM, on_sigterm)
if state.exists() and options.mode == "refuse":
    sys.exit("The folder is not empty.")
if state.exists() and options.mode != "restart":
    epoch = json.loads(state.read_text())["epoch"]
if options.lr > 5:
    raise OverflowError("The rate is too high.")
with (options.out / "calls").open("a") as calls:
    print(
        json.dumps({"from": epoch, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "cwd": str(Path.cwd())}), file=calls
    )
if options.child:
    code = f"import signal, time; signal.signal(15, signal.{options.child}); time.sleep(600)"
    (options.out / "child").write_text(str(subprocess.Popen([sys.executable, "-c", code], start_new_session=True).pid))
while epoch < options.epochs:
    time.sleep(options.pace)
    epoch += 1
    save()
    learnt = 1 / epoch if options.mode == "overfit" else 1 - 0.3 / epoch
    accuracy = learnt * (0.95 - 0.05 * math.log10(options.lr / 0.01) ** 2) if options.lr < 1 else math.nan
    print(f"epoch {epoch}: train accuracy: 1.0, accuracy={accuracy:.5f} latency_ms: {1000 * options.lr:g}")
    while options.brake and options.brake.exists():
        time.sleep(0.05)
