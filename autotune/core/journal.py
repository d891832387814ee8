"""A run's history: one JSON object a line, only ever appended to."""

import json
from pathlib import Path
from typing import Any

from autotune.core.errors import InputError
from autotune.core.jsonio import to_json

FORMAT = 1


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.exists():
            self.append("journal", format=FORMAT)

    def append(self, event: str, **details: object) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(to_json({"event": event, **details}) + "\n")


def read_journal(path: Path) -> list[dict[str, Any]]:
    """Every whole line. A last line that a crash cut short is left out."""
    events = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]
    if events and events[0]["format"] > FORMAT:
        raise InputError(f"{path} has format {events[0]['format']}, newer than {FORMAT}. Upgrade autotune.")
    return events
