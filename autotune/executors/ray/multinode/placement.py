"""What to reserve on a cluster: one bundle of resources for each worker, on as few nodes as there is room on."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from autotune.core.errors import InputError
from autotune.hardware.devices import Devices

Resources = Mapping[str, Mapping[str, float]]
"""By node."""

GPU_TYPE = "accelerator_type:"
EMPTY_CLUSTER = "The cluster has no GPUs or CPUs now. Say how many to ask its autoscaler for, as in --gpus 8."


def check_counts(gpus: int | None, cpus: int | None) -> None:
    if (gpus or 0) < 0 or (cpus is not None and cpus < 1):
        raise InputError("--gpus cannot be negative, nor --cpus less than 1. Ask for more.")


def pretends() -> bool:
    """To rehearse a cluster with no cards: Ray's GPUs are taken, and the work is done on CPUs."""
    return os.environ.get("AUTOTUNE_PRETEND_GPUS", "0") != "0"


@dataclass(frozen=True)
class ResourceRequest:
    bundle: dict[str, float]
    nodes: tuple[str | None, ...]
    """For each worker, the node that has room for it now."""

    @property
    def resource(self) -> str:
        return "GPU" if "GPU" in self.bundle else "CPU"

    @property
    def each(self) -> int:
        return int(self.bundle[self.resource])

    def describe(self, workers: int) -> str:
        return f"{workers * self.each} of {len(self.nodes) * self.each} {self.resource}s"


def request_for(
    gpus: int | None, cpus: int | None, undivided: bool, total: Resources, free: Resources
) -> ResourceRequest:
    """Unless told how many: all that are free, of the type of GPU that there is most of. Types are never mixed."""
    check_counts(gpus, cpus)
    has_gpus = any(each.get("GPU") for each in total.values())
    resource = "GPU" if gpus or (gpus is None and cpus is None and has_gpus) else "CPU"
    if not any(each.get(resource, 0) >= 1 for each in free.values()):
        free = total
    kinds = {node: next((name for name in total[node] if name.startswith(GPU_TYPE)), "") for node in total}
    counts: Counter[str] = Counter()
    for node, kind in kinds.items():
        counts[kind if resource == "GPU" else ""] += int(free.get(node, {}).get(resource, 0))
    kind = max(counts, key=lambda each: counts[each]) if counts.total() else ""
    room = {node: int(free.get(node, {}).get(resource, 0)) for node in total if kind in ("", kinds[node])}
    largest = max(room.values(), default=0)
    wanted = (gpus if resource == "GPU" else cpus) or (largest if undivided else sum(room.values()))
    if not wanted:
        raise InputError(EMPTY_CLUSTER)
    each = wanted if undivided else 1 if resource == "GPU" else Devices(max(1, min(largest, wanted))).threads_per_worker
    places: list[str | None] = [
        node for node in sorted(room, key=lambda node: -room[node]) for _ in range(room[node] // each)
    ]
    count = wanted // each
    return ResourceRequest({resource: each} | ({kind: 0.001} if kind else {}), (*places, *[None] * count)[:count])
