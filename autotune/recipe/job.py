"""One run of the trainer, and how it went. Probes, trials and the final run are all jobs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from autotune.data.tokens import HeldOut, TokenStore
from autotune.recipe.model import Recipe

Status = Literal["finished", "diverged", "out_of_memory", "out_of_time", "crashed"]


@dataclass(frozen=True)
class Scoring:
    """A held-out split to score after training, or an even sample of it."""

    split: str
    most_tokens: int | None = None
    span: int = 1
    """The length of the sample's pieces: a multiple of every sequence length that will score it."""

    def text(self, store: TokenStore) -> HeldOut:
        whole = store.held_out[self.split]
        return whole if self.most_tokens is None else whole.sample(self.most_tokens, self.span)


FINAL_SCORINGS = {"validation": Scoring("validation"), "test": Scoring("test")}


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    tokens: Path
    """The prepared data."""
    seconds: float | None = None
    """Time for all of it, from building the model to saving it."""
    scorings: dict[str, Scoring] = field(default_factory=dict)
    save_to: Path | None = None
    curve_to: Path | None = None


@dataclass(frozen=True)
class Outcome:
    status: Status
    error: str | None = None
    steps: int = 0
    flops: float | None = None
    """None if the job died without saying."""
    seconds: float = 0.0
    setup_seconds: float = 0.0
    step_seconds: float | None = None
    """The mean step, once under way."""
    first_losses: tuple[float, ...] = ()
    scores: dict[str, float] = field(default_factory=dict)
    scored_tokens: int = 0
    scoring_flops: float = 0.0
    scoring_seconds: float = 0.0
    saving_seconds: float = 0.0

    @property
    def ran_its_course(self) -> bool:
        """Whether every rank left the job in good order."""
        return self.status in ("finished", "diverged")

    def record(self) -> dict[str, object]:
        """What the journal keeps."""
        kept = ("status", "error", "steps", "seconds", "setup_seconds", "step_seconds", "scores", "scored_tokens")
        return {name: getattr(self, name) for name in kept}
