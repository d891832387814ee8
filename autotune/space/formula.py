"""The recipe that rules alone give: the answer with no search, and where a search starts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.recipe.model import Recipe
from autotune.techniques.stack import Stack, Value

DIALS = ("batch_tokens", "seq_len", "lr", "weight_decay")
"""In order: each rule may read those before it."""

# Past these, a model learns its training text by heart instead of the language.
MOST_EPOCHS = 8
LEAST_UNIQUE_TOKENS_PER_PARAM = 2

_SMALLEST_BATCH = 512
_LEAST_BPE_FLOPS = 2e11


@dataclass(frozen=True)
class Formula:
    factors: Mapping[str, float] = field(default_factory=dict)
    """How far each value stands from its rule."""

    @classmethod
    def through(cls, recipe: Recipe) -> "Formula":
        """The rules, moved so that they give this recipe at its own scale."""
        params, tokens = recipe.model.params, recipe.tokens or recipe.steps * recipe.batch_tokens
        settings = {**recipe.techniques, **{name: getattr(recipe, name) for name in DIALS}}
        factors = {name: settings[name] / _rule(name, params, tokens, settings) for name in DIALS}
        return cls({"params": params / cls().params(tokens), **factors})

    def params(self, tokens: float) -> float:
        """The size that suits so many tokens. A very short run gains more from width than from length."""
        return self.factors.get("params", 1.0) * tokens / min(14.0, max(3.0, 10 * (tokens / 2e6) ** 0.5))

    def value(self, name: str, params: float, tokens: float, settings: Mapping[str, Value]) -> float:
        return self.factors.get(name, 1.0) * _rule(name, params, tokens, settings)


def _rule(name: str, params: float, tokens: float, settings: Mapping[str, Value]) -> float:
    if name == "batch_tokens":
        # Step Law (arXiv 2503.04715), raised a third: near the best, fewer and larger steps save time.
        return float(max(_SMALLEST_BATCH, 0.77 * tokens**0.571))
    if name == "seq_len":
        # Long context pays only once a model has learnt the short.
        return float(min(2048, max(16, 42 * (tokens / 3e5) ** 0.45)))
    batch = float(settings["batch_tokens"])
    if name == "lr":
        return Stack.of({"optimizer": settings["optimizer"]}).optimizer.formula_lr(params, tokens, batch)
    # Weights forget over 1 / (lr x decay) steps, best kept a fixed share of the run. Short runs need none.
    return 1 / (float(settings["lr"]) * (0.25 * tokens / batch + 300))


def choose_tokenizer(flops: float, corpus_bytes: int) -> str:
    """Bytes for a tiny budget or corpus; else a vocabulary that grows with the model it will serve."""
    wanted = min(4096 * (flops / 1e13) ** 0.2, corpus_bytes / 2000, 65536)
    if flops < _LEAST_BPE_FLOPS or wanted < 400:
        return "bytes"
    return f"bpe-{2 ** round(math.log2(wanted))}"
