"""Carries a run's subject, and the user's code behind it, from the driver to the workers."""

import os
import pickle
import sys
from pathlib import Path
from typing import cast

import cloudpickle

from autotune.core.errors import InputError
from autotune.core.own_code import LOADED, import_file
from autotune.tasks.base import Subject
from autotune.techniques.catalogue import CATALOGUE, OWN, register


def pack(subject: Subject, file: Path) -> None:
    with file.open("wb") as stream:
        pickle.dump((sys.path, Path.cwd(), [each for each in LOADED if each.is_file()]), stream)
        try:
            cloudpickle.dump((subject, [CATALOGUE[name] for name in OWN]), stream)
        except Exception as error:
            raise InputError(
                f"Your code cannot be sent to the workers: {error}. Open files and connections inside its "
                "functions, or put it in a file and give it as file.py:name."
            ) from error


def unpack(file: Path) -> Subject:
    with file.open("rb") as stream:
        paths, folder, files = pickle.load(stream)
        sys.path += [each for each in paths if each not in sys.path]
        os.chdir(folder)
        for each in files:
            import_file(each)
        subject, techniques = pickle.load(stream)
    for entry in techniques:
        register(entry)
    return cast(Subject, subject)
