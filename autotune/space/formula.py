"""A task's rules, moved to pass through a known recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.recipe.model import Recipe
from autotune.tasks.rules import DIALS, Rules
from autotune.techniques.stack import Value


@dataclass(frozen=True)
class Formula:
    factors: Mapping[str, float] = field(default_factory=dict)
    """How far each value stands from its rule."""
    rules: Rules = field(default_factory=Rules)

    @classmethod
    def through(cls, recipe: Recipe, rules: Rules) -> "Formula":
        """The formula that gives this recipe at its own scale."""
        params, tokens, plain = recipe.model.params, recipe.tokens or recipe.steps * recipe.batch_tokens, cls({}, rules)
        settings = {**recipe.techniques, **{name: getattr(recipe, name) for name in DIALS}}
        by_rule = {name: plain.value(name, params, tokens, settings) for name in rules.dials}
        factors = {name: settings[name] / value for name, value in by_rule.items() if value}
        return cls({"params": params / rules.params(tokens), **factors}, rules)

    def params(self, tokens: float) -> float:
        return self.factors.get("params", 1.0) * self.rules.params(tokens)

    def value(self, name: str, params: float, tokens: float, settings: Mapping[str, Value]) -> float:
        return self.factors.get(name, 1.0) * float(getattr(self.rules, name)(params, tokens, settings))
