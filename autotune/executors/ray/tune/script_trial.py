"""The Tune side of a call of a user's script. Tune places its actor, gives it GPUs, and reuses it for the next."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.core.loading import collector_paused

with collector_paused():
    import ray
    from ray import tune

    from autotune.executors.ray.multinode import agent
    from autotune.executors.ray.multinode.node import Node
    from autotune.executors.scripts.calls import Call, Program, Update
    from autotune.executors.scripts.launcher import Launcher
    from autotune.io.files import files_in
    from autotune.io.transfer import Disk, copy_files

POLL_SECONDS = 0.25
_TRANSFER_TIMEOUT = 120.0


@dataclass(frozen=True, repr=False)
class DriverFiles:
    """What a node needs that does not share the driver's disk."""

    node: Mapping[str, Any]
    """Ray's description of the driver's node."""
    marker: Path
    """A file that only the driver's disk has."""
    checksums: dict[Path, tuple[int, int] | None]
    executables: frozenset[Path]


@dataclass(frozen=True, repr=False)
class TuneCall:
    program: Program
    call: Call
    files: Any
    """A reference to the `DriverFiles`, on a cluster."""


class ScriptTrial(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        given: TuneCall = config["_job"]
        self._files: DriverFiles | None = given.files and ray.get(given.files)
        self._is_apart = bool(self._files and not self._files.marker.exists())
        self._fetched: list[Path] = []
        self._refusal = self._fetch_program(given.program) if self._is_apart else None
        # Ray has set the variable for the GPUs that it gave this actor.
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if given.program.gpus else []
        self._launcher = Launcher(given.program, gpus)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        call = self._call = new_config["_job"].call
        if self._is_apart:
            shutil.rmtree(call.folder, ignore_errors=True)
            self._copy(
                self._driver, Disk(), [*self._driver.ask(files_in, call.folder), *self._driver.ask(files_in, call.log)]
            )
        if not self._refusal:
            self._launcher.start(call)
        return True

    def step(self) -> dict[str, Any]:
        update = Update(refusal=self._refusal) if self._refusal else self._launcher.poll(POLL_SECONDS)
        if update.exit and self._is_apart:
            folder = self._call.folder
            self._driver.ask(shutil.rmtree, folder, True)
            self._copy(Disk(), self._driver, [*files_in(folder), *files_in(self._call.log)])
            shutil.rmtree(folder, ignore_errors=True)
        fetched, self._fetched = self._fetched, []
        return {"done": bool(update.exit or self._refusal), "outcome": update, "_fetched": fetched}

    def stop_call(self, grace: float) -> None:
        self._launcher.stop(grace)

    def cleanup(self) -> None:
        self._launcher.close()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """The script keeps its own, in its folder."""

    @cached_property
    def _driver(self) -> Node:
        assert self._files
        return Node(dict(self._files.node), _TRANSFER_TIMEOUT)

    def _copy(self, source: Node | Disk, target: Node | Disk, files: list[Path]) -> None:
        copy_files(source, target, {str(each): str(each) for each in files})

    def _fetch_program(self, program: Program) -> str | None:
        assert self._files
        lacking, different = agent.compare(self._files.checksums)
        if different:
            where = ray.util.get_node_ip_address()
            return f"Node {where} has another {different[0]} than the driver. Remove or update it."
        program.working_folder.mkdir(parents=True, exist_ok=True)
        self._copy(self._driver, Disk(), lacking)
        for file in self._files.executables.intersection(lacking):
            file.chmod(0o755)
        self._fetched = lacking
        return None
