"""Measures this machine into a hardware file."""

from pathlib import Path
from tempfile import TemporaryDirectory

from autotune.api.chatter import chatter_to
from autotune.api.request import PathLike
from autotune.cluster.embedded import ray_session, usable_devices
from autotune.core.devices import Devices
from autotune.core.errors import InputError
from autotune.core.hardware import PRECISIONS, Hardware


def profile(*, gpus: int | None = None, cpus: int | None = None, out: PathLike | None = None) -> Hardware:
    devices, target = usable_devices(gpus, cpus), None if out is None else Path(out).expanduser()
    if target and target.exists():
        raise InputError(f"{out} already exists, and nothing is overwritten. Choose another --out.")
    if target and not target.parent.is_dir():
        raise InputError(f"--out {out}: there is no folder {target.parent}. Create it.")
    with TemporaryDirectory() as logs, chatter_to(Path(logs, "driver.log")), ray_session(devices, Path(logs)):
        from autotune.cluster.pool import open_pool

        with open_pool(devices, Path(logs), None) as pool:
            pool.wait_until_warm()
            found = pool.profile()
    # Ranks keep in step, so the slowest sets the pace.
    slowest = {name: (max if name == "latency" else min)(each[name] for each in found) for name in found[0]}
    hardware = as_hardware(devices, {name: float(f"{value:.3g}") for name, value in slowest.items()})
    if target:
        hardware.save(target)
    return hardware


def as_hardware(devices: Devices, measured: dict[str, float]) -> Hardware:
    """A built-in card keeps its maker's peaks, and gets the share of them that it really sustains."""
    usual, rates = devices.hardware, {name: measured[name] for name in PRECISIONS if name in measured}
    changes: dict[str, object] = {"host_gb_per_s": measured.get("host", usual.host_gb_per_s)}
    if "link" in measured:
        changes["link"] = {"gb_per_s": measured["link"], "latency_us": measured["latency"], "sustained": 1.0}
    if devices.card:
        main = next(name for name in ("bf16", "fp16", "fp32") if name in rates)
        return usual.replace(sustained=round(rates[main] / usual.tflops[main], 3), **changes)
    if devices.gpus:
        return usual.replace(tflops=rates, sustained=1.0, memory_gb_per_s=measured["memory"], **changes)
    each = Hardware.speed_of_threads(devices.threads_per_worker)
    return usual.replace(
        count=devices.cpus,
        per_node=devices.cpus,
        tflops={name: float(f"{rate / each:.3g}") for name, rate in rates.items()},
        memory_gib=round(usual.memory_gib * usual.count / devices.cpus, 2),
        memory_gb_per_s=round(measured["memory"] / each, 1),
        **changes,
    )
