"""A Ray actor that owns one device, and runs one rank of job after job."""

import os
import sys
import time
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray

from autotune.core.loading import collector_paused
from autotune.executors.payload import unpack
from autotune.executors.ray.heartbeat import Heartbeat
from autotune.executors.ray.worker_group import Rendezvous
from autotune.executors.runner import Runner, device_environment, runner_for
from autotune.hardware.devices import Devices
from autotune.io.appending import SafeStream
from autotune.recipe.job import Job, Outcome
from autotune.trainer.reporter import Phase


class Worker:
    def __init__(
        self, name: str, mailbox: Any, devices: Devices, log: Path, payload: Path, shared_gpu: int | None = None
    ) -> None:
        """`shared_gpu` is the number of a GPU that Ray gave to another worker, and that this one uses too."""
        self._devices, self._mailbox, self._payload = devices, mailbox, payload
        self._heartbeat = Heartbeat(name, mailbox, log)
        self._runner: Runner | None = None
        self._store: Any = None
        self._last: tuple[Rendezvous, Outcome] | None = None
        with suppress(OSError):
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as file:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(file.fileno(), stream.fileno())
        sys.stdout, sys.stderr = SafeStream(sys.stdout), SafeStream(sys.stderr)
        if interface := _interface_of(ray.util.get_node_ip_address()):
            # Gloo would go by the host's name, which often resolves to loopback.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        given = ray.get_gpu_ids() if shared_gpu is None else [gpu.id for gpu in devices.gpus[shared_gpu:][:1]]
        os.environ.update(device_environment(devices, [str(each) for each in given]))

    def load_trainer(self) -> None:
        with collector_paused(), self._heartbeat.during(Phase.START_UP):
            from autotune.trainer.job import load_libraries

            load_libraries()

    def warm_up(self) -> dict[str, str]:
        """Loads the task, if there is one yet, and its libraries. Returns the variables that name its device."""
        if self._runner is None and self._payload.exists():
            with collector_paused(), self._heartbeat.during(Phase.START_UP) as reporter:
                self._runner = runner_for(unpack(self._payload))
                self._runner.warm_up(self._devices.kind, reporter)
        return {name: os.environ.get(name, "") for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK")}

    def run(self, job: Job, rank: int, rendezvous: Rendezvous, seconds: float | None) -> Outcome:
        """A second call with the same rendezvous returns the first one's outcome."""
        assert self._runner
        if not self._last or self._last[0] != rendezvous:
            with self._heartbeat.during(Phase.SET_UP, None if rank else rendezvous.name) as reporter:
                join_group = partial(self._process_group, job.recipe.layout.device, rank, rendezvous)
                self._last = rendezvous, self._runner.run(job, join_group, seconds, reporter)
        return self._last[1]

    def profile(self, rank: int, rendezvous: Rendezvous) -> dict[str, float]:
        from autotune.trainer.parallel.group import local_device
        from autotune.trainer.profile import measure

        with self._process_group(self._devices.kind, rank, rendezvous):
            return measure(local_device(self._devices.kind), list(self._devices.hardware.tflops))

    def _process_group(self, kind: str, rank: int, rendezvous: Rendezvous) -> AbstractContextManager[None]:
        from autotune.trainer.parallel.group import process_group, reach_store, serve_store

        if rendezvous.file:
            rendezvous.file.parent.mkdir(parents=True, exist_ok=True)
        elif rank:
            while not (address := ray.get(self._mailbox.store_address.remote(rendezvous.name))):
                time.sleep(0.01)
            self._store = reach_store(address[0], address[1], rendezvous.ranks)
        else:
            self._store = serve_store(host := ray.util.get_node_ip_address(), rendezvous.ranks)
            self._mailbox.store_address.remote(rendezvous.name, (host, self._store.port))
        return process_group(kind, rank, rendezvous.ranks, rendezvous.file or self._store)


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, known in interfaces if address in (each.address for each in known)), None)
