"""study.log, which optuna-dashboard can open."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import BaseJournalBackend, JournalFileBackend, JournalStorage

from autotune.core.errors import InputError
from autotune.io.appending import Appender

STUDY, STUDY_NAME = "study.log", "autotune"
_FIRST_KEY = b'{"op_code"'


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Silences Optuna's info messages, and then restores the caller's verbosity."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def new_study(path: Path | None, metric: str, maximizes: bool, **options: Any) -> optuna.Study:
    """It replaces the file, since a run's journal is the record and the study only shows it."""
    if path:
        path.unlink(missing_ok=True)
    with quiet_optuna():
        study = optuna.create_study(
            study_name=STUDY_NAME,
            storage=JournalStorage(StudyLog(path)) if path else None,
            direction="maximize" if maximizes else "minimize",
            **options,
        )
        study.set_metric_names([metric])
    return study


def read_study(path: Path, metric: str, maximizes: bool) -> optuna.Study:
    """Returns a copy in memory, so that nothing done with it changes the run. With no file it is empty."""
    if not path.is_file():
        return new_study(None, metric, maximizes)
    memory = optuna.storages.InMemoryStorage()
    with quiet_optuna():
        saved = JournalStorage(JournalFileBackend(str(path)))
        optuna.copy_study(from_study_name=STUDY_NAME, from_storage=saved, to_storage=memory)
        return optuna.load_study(study_name=STUDY_NAME, storage=memory)


class StudyLog(BaseJournalBackend):
    """Writes the format of Optuna's file backend, whose lock outlives a crash and which fails on a full disk."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        *lines, torn = (content := path.read_bytes() if path.exists() else b"").split(b"\n")
        try:
            self._logs: list[dict[str, Any]] = [json.loads(line) for line in lines]
            is_study = all("op_code" in each for each in self._logs)
        except (ValueError, TypeError):
            is_study = False
        if not is_study or (torn and not _FIRST_KEY.startswith(torn[: len(_FIRST_KEY)])):
            raise InputError(f"{path} is not the journal of an Optuna study, and is not overwritten. Give a new path.")
        if torn:  # by a crash or a full disk
            os.truncate(path, len(content) - len(torn))
        self._file, self._forgotten = Appender(path), 0

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        """Its one reader never asks twice for a line that it has applied."""
        del self._logs[: log_number_from - self._forgotten]
        self._forgotten = log_number_from
        return list(self._logs)

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        for line in map(json.dumps, logs):
            self._logs.append(json.loads(line))
            self._file.add(line)
