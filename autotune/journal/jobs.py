"""One job as the journal tells of it."""

from dataclasses import dataclass

from autotune.journal.events import JobReserved, JobSettled
from autotune.journal.records import RecipeRecord
from autotune.tasks.defaults import NUMERIC_PARAMS
from autotune.tasks.registry import OWN_LOOP
from autotune.techniques.stack import Value

SIZE, TOKENS = "scale.params", "scale.tokens"
"""The names of a trial's scale, among its settings."""


@dataclass
class JobRecord:
    reserved: JobReserved
    settled: JobSettled | None = None
    """None while it runs, or if its process was killed."""

    @property
    def name(self) -> str:
        return self.reserved.name

    @property
    def kind(self) -> str:
        """`probe`, `trial`, `fork` or `final`."""
        return self.name.partition("-")[0]

    @property
    def is_trial(self) -> bool:
        return self.kind in ("trial", "fork")

    @property
    def recipe(self) -> RecipeRecord:
        return self.reserved.recipe

    @property
    def status(self) -> str:
        return self.settled.status if self.settled else "unfinished"

    @property
    def params(self) -> int:
        return self.recipe.size.params

    @property
    def tokens(self) -> int:
        """Those that it trained on, or else those that were planned."""
        return ((self.settled and self.settled.steps) or self.recipe.steps) * self.recipe.batch_tokens

    @property
    def is_whole_run(self) -> bool:
        return self.reserved.whole

    @property
    def score(self) -> float | None:
        """A trial's score on the search's validation subset."""
        return self.settled.scores.get("subset") if self.settled else None

    @property
    def seconds(self) -> float | None:
        return self.settled.seconds if self.settled else None

    @property
    def flops(self) -> float:
        return (self.settled and self.settled.flops) or self.reserved.flops

    @property
    def error(self) -> str | None:
        return self.settled.error if self.settled else None

    @property
    def settings(self) -> dict[str, Value]:
        """Those that had an effect. A user's own loop does not take the trainer's."""
        unused = NUMERIC_PARAMS if self.recipe.task == OWN_LOOP else ()
        return {name: each for name, each in self.recipe.settings.items() if name not in unused}
