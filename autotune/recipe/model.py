"""A recipe: everything a run needs, with every value resolved."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from autotune.core.budget import parse_budget
from autotune.core.layout import Layout
from autotune.core.units import parse_count
from autotune.nn.architecture import Architecture
from autotune.tasks.shapes import Shape
from autotune.techniques.catalogue import SLOTS
from autotune.techniques.stack import Stack, Value, read_setting

FORMAT = 1

Count = Annotated[int, BeforeValidator(lambda given: parse_count(given) if isinstance(given, str) else given)]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Data(_Part):
    sources: tuple[str, ...] = ()
    """None means the demo corpus."""
    tokenizer: str
    fingerprint: str = ""


class Forecast(_Part):
    """The validation score expected of a recipe, with its 90% interval."""

    value: float
    low: float
    high: float
    made_for: str = ""
    """A digest of the recipe, which tells when an edit has made the forecast void."""


class Recipe(_Part):
    format: Literal[1] = 1
    task: Literal["lm"] = "lm"
    budget: str
    data: Data
    model: Shape
    seq_len: Count = Field(ge=2)
    batch_tokens: Count = Field(ge=2)
    lr: float = Field(gt=0)
    weight_decay: float = Field(ge=0)
    steps: Count = Field(ge=1)
    """Exact under a FLOP budget. Under a time budget the clock ends the run, unless this does first."""
    tokens: Count | None = Field(None, ge=1)
    """How many the run was planned to see."""
    seed: int = Field(0, ge=0, lt=2**63)
    techniques: dict[str, Value]
    layout: Layout
    forecast: Forecast | None = None

    @field_validator("budget")
    @classmethod
    def _is_budget(cls, text: str) -> str:
        parse_budget(text, "budget")
        return text

    @field_validator("techniques", mode="before")
    @classmethod
    def _resolve(cls, given: object) -> dict[str, Value]:
        if not isinstance(given, dict):
            raise ValueError("techniques should hold `name: value` lines.")
        settings = {str(name): read_setting(str(name), value) for name, value in given.items()}
        for slot, entries in SLOTS.items():
            if slot not in settings:
                raise ValueError(f"techniques.{slot} is missing. Add `{slot}: {entries[0].name}`.")
        return Stack.of(settings).settings()

    @model_validator(mode="after")
    def _hangs_together(self) -> "Recipe":
        laid_out = self.layout.sequences * self.seq_len
        if laid_out != self.batch_tokens:
            raise ValueError(
                f"batch_tokens is {self.batch_tokens}, but seq_len x layout.dp x layout.micro_batch x "
                f"layout.grad_accum is {laid_out}. Change one so that they agree."
            )
        if conflict := self.stack.conflict(self.layout):
            raise ValueError(f"{conflict}.")
        return self

    @cached_property
    def stack(self) -> Stack:
        return Stack.of(self.techniques)

    @cached_property
    def architecture(self) -> Architecture:
        return self.stack.shape(Architecture(**self.model.model_dump(), seq_len=self.seq_len))

    def replace(self, **changes: Any) -> "Recipe":
        """A checked copy with some fields changed."""
        return Recipe(**{name: getattr(self, name) for name in Recipe.model_fields} | changes)

    def with_forecast(self, forecast: Forecast | None) -> "Recipe":
        return self.replace(forecast=forecast and forecast.model_copy(update={"made_for": self._digest()}))

    @property
    def forecast_holds(self) -> bool:
        return self.forecast is not None and self.forecast.made_for == self._digest()

    def _digest(self) -> str:
        numbers = [self.seq_len, self.batch_tokens, self.lr, self.weight_decay, self.steps, self.model.params]
        active = sorted((name, value) for name, value in self.techniques.items() if value is not False)
        return "r" + hashlib.sha256(json.dumps([self.budget, numbers, active]).encode()).hexdigest()[:8]

    def deepspeed_config(self) -> dict[str, Any]:
        return self.stack.deepspeed(self.layout)

    def save(self, path: str | Path) -> None:
        from autotune.recipe.files import save_recipe

        save_recipe(self, Path(path))

    @classmethod
    def load(cls, path: str | Path) -> "Recipe":
        """From a recipe file, or from a run folder."""
        from autotune.recipe.files import load_recipe

        return load_recipe(Path(path).expanduser())
