"""The part of a recipe that says how a user's own script or function is run."""

import math
import shlex
from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from autotune.script.command import GPUS, OUT, PORT, SEED, fill
from autotune.techniques.stack import Value


class ScriptRun(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True)

    command: tuple[str, ...] = ()
    """Its placeholders are filled from the recipe's parameters. A function has none."""
    metric: str
    maximizes: bool
    length: str = ""
    """The name of the script's measure of length."""
    lengths: tuple[PositiveInt | PositiveFloat, ...] = ()
    """The script is run with each of these in turn, in one folder."""
    require: tuple[str, ...] = ()
    gpus: float = Field(0, ge=0)

    @model_validator(mode="after")
    def _lengths_grow(self) -> "ScriptRun":
        if bool(self.length) != bool(self.lengths) or list(self.lengths) != sorted(set(self.lengths)):
            raise ValueError("script.lengths should list ever larger values of script.length. Give both, or neither.")
        return self

    def lines(self, parameters: Mapping[str, Value], seed: int, out: object) -> list[str]:
        """The commands as a shell would take them, writing to the folder `out`."""
        values = {SEED: seed, GPUS: math.ceil(self.gpus) or 1, PORT: 29500, **parameters, OUT: out}
        each = [{self.length: length} for length in self.lengths] or [{}]
        return [shlex.join(fill(self.command, values | length)) for length in each if self.command]
