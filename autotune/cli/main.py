"""The entry point: finds the commands and turns failures into messages and exit statuses."""

import importlib
import pkgutil
import sys

from cyclopts import App, CycloptsError, Parameter

from autotune.cli import commands
from autotune.cli.output import print_json
from autotune.core.errors import AutotuneError


def main() -> None:
    app = App(name="autotune", default_parameter=Parameter(negative=()), result_action="return_value")
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(importlib.import_module(f"{commands.__name__}.{module.name}").command, name=module.name)
    try:
        app(sys.argv[1:], exit_on_error=False, print_error=False)
    except (AutotuneError, CycloptsError) as error:
        print(f"autotune: {error}", file=sys.stderr)
        if "--json" in sys.argv:
            print_json({"status": "failed", "error": str(error)})
        sys.exit(getattr(error, "exit_status", 2))
