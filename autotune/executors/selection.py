"""Chooses the executor for a run."""

import os
import sys
import threading

from autotune.core.errors import InputError
from autotune.executors.base import DeviceRequest, Executor
from autotune.executors.local import LocalExecutor
from autotune.executors.ray.executor import ClusterExecutor, RayExecutor
from autotune.executors.ray.local_cluster import in_session
from autotune.hardware.devices import find_devices


def chosen_executor(address: str | None) -> str:
    """What AUTOTUNE_EXECUTOR says: `ray`, `local` or nothing."""
    chosen = os.environ.get("AUTOTUNE_EXECUTOR", "").strip().lower()
    if chosen not in ("", "ray", "local"):
        raise InputError(f"AUTOTUNE_EXECUTOR is {chosen!r}. Set it to ray or local, or unset it.")
    if chosen == "local" and address:
        raise InputError("AUTOTUNE_EXECUTOR=local cannot be used, as --address is given. Unset it.")
    return chosen


def select_executor(address: str | None, request: DeviceRequest, no_search: bool) -> Executor:
    """Ray, unless AUTOTUNE_EXECUTOR says otherwise or the run is --no-search on one device."""
    if (chosen := chosen_executor(address)) == "local":
        if obstacle := _obstacle_to_local():
            raise InputError(f"AUTOTUNE_EXECUTOR=local cannot be used, as {obstacle}. Unset it.")
        return LocalExecutor()
    if address:
        return ClusterExecutor(address)
    if chosen or not no_search or request.undivided or in_session() or _obstacle_to_local() or _has_begun_cuda():
        return RayExecutor()
    devices = find_devices(request.gpus, request.cpus)
    return LocalExecutor() if devices.workers == 1 and _deepspeed_can_use(devices.kind) else RayExecutor()


def _obstacle_to_local() -> str | None:
    if threading.current_thread() is not threading.main_thread():
        return "this is not the main thread"
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        return "this process already has a torch process group"
    return None


def _deepspeed_can_use(device_kind: str) -> bool:
    """DeepSpeed chooses its kind of device once, when it is first imported."""
    deepspeed = sys.modules.get("deepspeed")
    return not deepspeed or deepspeed.get_accelerator().device_name() == device_kind


def _has_begun_cuda() -> bool:
    """Then the caller's tensors may fill the GPU, and it is too late to choose which GPU is visible."""
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())
