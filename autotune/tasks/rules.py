"""A task's rules of thumb: the recipe with no search, and where a search starts."""

import math
from collections.abc import Mapping
from types import MappingProxyType

from autotune.techniques.stack import Stack, Value

DIALS = ("batch_tokens", "seq_len", "lr", "weight_decay")
"""In order: each rule may read those before it."""


class Rules:
    """For pretraining on text. Other tasks override what differs."""

    dials: tuple[str, ...] = DIALS
    most_epochs: float = 8
    """Past this, a model learns its training data by heart."""
    least_batch = 256
    """Smaller batches cost no more FLOPs, but are nearly all overhead in time."""
    fewest_trial_steps, fewest_trial_tokens = 16, 12_000
    """Below these a run learns little more than frequencies, and says nothing of a real one."""
    doubt = 1.0
    """How far the best values may stand from these rules, relative to pretraining on text."""
    spare_search = 0.0
    """The most that a search takes of a budget which the data cannot use, in final runs."""
    rate_differs_by = "optimizer"
    """The slot whose entries each have their own best rate."""
    options: Mapping[str, tuple[Value, ...]] = MappingProxyType({})
    """Slots and switches whose default options differ from the catalogue's, the formula's first."""
    defaults: Mapping[str, Value] = MappingProxyType({})
    """Techniques' own settings whose defaults differ from the catalogue's."""
    effects: Mapping[str, tuple[float, float]] = MappingProxyType({})
    """Techniques whose prior (effect, spread) differs from the catalogue's."""

    def params(self, tokens: float) -> float:
        """The size that suits so many tokens. A very short run gains more from width than from length."""
        return float(tokens / min(14.0, max(3.0, 10 * (tokens / 2e6) ** 0.5)))

    def most_params(self, unique_tokens: float) -> float:
        return unique_tokens / 2

    def batch_tokens(self, params: float, tokens: float, settings: Mapping[str, Value]) -> float:
        # Step Law (arXiv 2503.04715), raised a third: near the best, fewer and larger steps save time.
        return float(max(512, 0.77 * tokens**0.571))

    def seq_len(self, params: float, tokens: float, settings: Mapping[str, Value]) -> float:
        # Long context pays only once a model has learnt the short.
        return float(min(2048, max(16, 42 * (tokens / 3e5) ** 0.45)))

    def lr(self, params: float, tokens: float, settings: Mapping[str, Value]) -> float:
        optimizer = Stack.of({"optimizer": settings["optimizer"]}).optimizer
        return optimizer.formula_lr(params, tokens, float(settings["batch_tokens"]))

    def weight_decay(self, params: float, tokens: float, settings: Mapping[str, Value]) -> float:
        # Weights forget over 1 / (lr x decay) steps, best kept a fixed share of the run. Short runs need none.
        return 1 / (float(settings["lr"]) * (0.25 * tokens / float(settings["batch_tokens"]) + 300))


class ExampleRules(Rules):
    """For a model trained from scratch on whole examples. Here a token is one example."""

    dials: tuple[str, ...] = ("batch_tokens", "lr", "weight_decay")
    most_epochs: float = 100
    least_batch = 8
    fewest_trial_tokens = 256
    doubt, spare_search = 1.5, 8.0

    def params(self, tokens: float) -> float:
        return 0.15 * tokens

    def most_params(self, unique_tokens: float) -> float:
        return 200 * unique_tokens

    def batch_tokens(self, params: float, tokens: float, settings: Mapping[str, Value]) -> float:
        return max(16.0, 0.2 * math.sqrt(tokens))

    def lr(self, params: float, tokens: float, settings: Mapping[str, Value]) -> float:
        # Transformers with normalised blocks bear higher rates than most models do.
        return 0.3 * super().lr(max(params, 2e4), tokens, settings)
