"""Carries a run's task or function, and the user's code behind it, from the driver to the workers."""

import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from autotune.core.errors import InputError
from autotune.io.files import replacing
from autotune.io.kept_code import install
from autotune.io.user_code import users_modules
from autotune.techniques.catalogue import CATALOGUE, OWN, register


def pack(task: object, file: Path) -> None:
    """With the code as it is now, so that a worker which starts hours later does not load an edit."""
    with replacing(file) as partial, partial.open("wb") as stream:
        pickle.dump((sys.path, Path.cwd(), users_modules()), stream)
        try:
            cloudpickle.dump((task, [CATALOGUE[name] for name in OWN]), stream)
        except Exception as error:
            raise InputError(
                f"Your code cannot be sent to the workers: {error}. Open files and connections inside its "
                "functions, or put it in a file and give it as file.py:name."
            ) from error


def unpack(file: Path) -> Any:
    with file.open("rb") as stream:
        paths, folder, code = pickle.load(stream)
        sys.path += [each for each in paths if each not in sys.path]
        with suppress(OSError):  # another node may have no such folder
            os.chdir(folder)
        install(code)
        task, techniques = pickle.load(stream)
    for entry in techniques:
        register(entry)
    return task
