"""What every command shares about its output."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from autotune.core.jsonio import to_json

if TYPE_CHECKING:
    from autotune.api.result import Result

JsonFlag = Annotated[bool, Parameter(name="--json", help="Print one JSON document on stdout, and nothing else there.")]


def print_json(document: object) -> None:
    print(to_json(document, indent=2), flush=True)


def print_result(result: "Result", as_json: bool) -> None:
    from autotune.api.summary import summarise

    if as_json:
        print_json(result.to_dict())
    else:
        print(f"\n{summarise(result)}", flush=True)
