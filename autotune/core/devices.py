"""The devices a run may use, found without loading torch."""

import math
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from autotune.core.errors import InputError

# Every worker loads torch, so a large CPU is split into a few workers with several threads each.
_MOST_CPU_WORKERS = 8


@dataclass(frozen=True)
class Gpu:
    id: str
    name: str
    memory_bytes: float
    capability: float


@dataclass(frozen=True)
class Devices:
    cpus: int
    gpus: tuple[Gpu, ...] = ()
    cpu_has_bf16: bool = False
    undivided: bool = False
    """One worker has them all."""

    @property
    def kind(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.gpus else "cpu"

    @property
    def workers(self) -> int:
        if self.undivided:
            return 1
        # Of the counts that leave the fewest cores over, the largest.
        counts = range(min(self.cpus, _MOST_CPU_WORKERS), min(self.cpus, 3) - 1, -1)
        return len(self.gpus) or min(counts, key=lambda count: self.cpus % count)

    @property
    def threads_per_worker(self) -> int:
        return max(1, self.cpus // self.workers)

    @property
    def has_bf16(self) -> bool:
        """Whether bfloat16 runs in hardware. Emulated, it is many times slower than fp32."""
        return all(gpu.capability >= 8 for gpu in self.gpus) if self.gpus else self.cpu_has_bf16

    @property
    def memory_per_worker(self) -> float:
        if self.gpus:
            return min(gpu.memory_bytes for gpu in self.gpus)
        return psutil.virtual_memory().total / self.workers

    def describe(self) -> str:
        if self.gpus:
            return f"{len(self.gpus)} x {self.gpus[0].name}"
        return f"{self.cpus} CPU core{'s' if self.cpus > 1 else ''}"


def find_devices(gpus: int | None = None, cpus: int | None = None) -> Devices:
    """What was asked for, or all there is."""
    cores, cards = _usable_cores(), _visible_gpus()
    if cpus is not None and not 1 <= cpus <= cores:
        raise InputError(f"--cpus {cpus} cannot be met: this machine has {cores}. Ask for 1 to {cores}.")
    if gpus is not None and gpus < 0:
        raise InputError(f"--gpus {gpus} is negative. Use --gpus 0 to train on the CPU.")
    if gpus is not None and gpus > len(cards):
        raise InputError(
            f"--gpus {gpus} cannot be met: this machine has {len(cards) or 'none'}. "
            f"Use --gpus {len(cards)}, or run where the GPUs are. (`autotune plan`, for hardware that "
            "is not here, and --address, for a Ray cluster, are not in this version.)"
        )
    return Devices(cpus or cores, tuple(cards[:gpus]), _cpu_has_bf16())


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _read("/sys/fs/cgroup/cpu.max").split()
    if quota and quota[0].isdigit():
        cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def _cpu_has_bf16() -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_read("/proc/cpuinfo").split())


def _visible_gpus() -> list[Gpu]:
    query = [
        "nvidia-smi",
        "--query-gpu=index,uuid,name,memory.total,compute_cap",
        "--format=csv,noheader,nounits",
    ]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return parse_gpus(listing, os.environ.get("CUDA_VISIBLE_DEVICES"))


def parse_gpus(listing: str, visible: str | None) -> list[Gpu]:
    """The cards in nvidia-smi's listing that CUDA_VISIBLE_DEVICES lets through, under its names."""
    rows = [[cell.strip() for cell in line.split(",")] for line in listing.splitlines() if line.strip()]
    wanted = [row[0] for row in rows] if visible is None else [name.strip() for name in visible.split(",")]
    cards = []
    for given in wanted:
        row = next((r for r in rows if given == r[0] or (given[:4] == "GPU-" and r[1].startswith(given))), None)
        if row is None:
            break  # CUDA also stops at the first name it does not know.
        # A card that shares the host's memory reports none of its own.
        memory = float(row[3]) * 2**20 if row[3].isdigit() else psutil.virtual_memory().total
        cards.append(Gpu(given, row[2], memory, float(row[4])))
    return cards
