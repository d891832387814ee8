"""What every command shares about its output."""

from typing import Annotated

from cyclopts import Parameter

from autotune.core.jsonio import to_json

JsonFlag = Annotated[
    bool, Parameter(name="--json", help="Print one JSON document on stdout, and nothing else there.")
]


def print_json(document: object) -> None:
    print(to_json(document, indent=2), flush=True)
