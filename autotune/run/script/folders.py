"""The folders of a script's trials, and `model/`, which at all times holds the best finished call's files."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from autotune.core.messages import Messages
from autotune.io.disks import free_bytes
from autotune.io.files import files_in, replacing, replacing_folder
from autotune.journal.calls import CallHistory, CallRecord
from autotune.tasks.registry import SCRIPT
from autotune.tasks.saved import write_manifest

_SPARE_FOLDERS = 3


class TrialFolders:
    def __init__(self, run: Path, history: CallHistory, messages: Messages) -> None:
        self._trials, self.model, self._history, self._messages = run / "trials", run / "model", history, messages
        self.largest = 0
        """In bytes."""

    def of(self, trial: int) -> Path:
        return self._trials / f"trial-{trial}"

    def prepare(self, trial: int, is_emptied: bool, slots: int) -> None:
        """Before a call starts."""
        if is_emptied:
            shutil.rmtree(self.of(trial), ignore_errors=True)
        self._make_room(trial, slots)
        for file in files_in(self.of(trial)):
            if file.stat().st_nlink > 1 and not file.is_symlink() and self._is_in_model(file, trial):
                with replacing(file) as own:  # or the script would write over the model
                    shutil.copy2(file, own)

    def _is_in_model(self, file: Path, trial: int) -> bool:
        twin = self.model / file.relative_to(self.of(trial))
        return twin.exists() and twin.samefile(file)

    def measure(self, trial: int) -> None:
        self.largest = max(self.largest, sum(each.stat().st_size for each in files_in(self.of(trial))))

    def keep(self, call: CallRecord) -> None:
        """Hard links take no time and no space."""
        if not any(self.of(call.trial).glob("*")):
            shutil.rmtree(self.model, ignore_errors=True)  # it would be another trial's
            return
        with replacing_folder(self.model) as partial:
            shutil.copytree(self.of(call.trial), partial, symlinks=True, copy_function=_link, dirs_exist_ok=True)
            for link in (each for each in partial.rglob("*") if each.is_symlink()):
                _keep_inside(link, self.of(call.trial), partial)
            write_manifest(partial, SCRIPT, None)

    def _make_room(self, spared: int, slots: int) -> None:
        history, wanted = self._history, (slots + _SPARE_FOLDERS) * self.largest
        if not wanted or free_bytes(self._trials) >= wanted:
            return
        best_first = dict.fromkeys(each.trial for each in [*history.ranked(history.finished), *history.calls])
        for trial in reversed(best_first):
            if trial != spared and history.trials[trial][-1].status != "running" and free_bytes(self._trials) < wanted:
                shutil.rmtree(self.of(trial), ignore_errors=True)
                self._messages.note("The disk is nearly full, so the folders of the worst trials are deleted.")


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no links
        shutil.copy2(source, target)


def _keep_inside(link: Path, source: Path, copy: Path) -> None:
    """A link such as `last.ckpt` must not lead back to the trial's folder, which may be trained on."""
    with suppress(ValueError):
        target = copy / link.readlink().relative_to(source)
        link.unlink()
        link.symlink_to(os.path.relpath(target, link.parent))
