"""What a survey finds: where a corpus's text and tokens are, and what identifies them."""

import json
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

from autotune.data.sampling import POINTS
from autotune.data.spans import Span
from autotune.data.token_files import Stretch

BYTES_PER_TOKEN = 4
"""A guess, for decisions that come before there is a tokenizer."""

_FEWEST_POINTS = 32


@dataclass(frozen=True)
class Strand:
    """Data that is drawn from as one. A strand for training is text or tokens, never both."""

    name: str
    weight: float | None
    spans: tuple[Span, ...] = ()
    stretches: tuple[Stretch, ...] = ()

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans) + BYTES_PER_TOKEN * sum(each.tokens for each in self.stretches)


@dataclass(frozen=True)
class Corpus:
    strands: tuple[Strand, ...]
    own: dict[str, Strand] = field(default_factory=dict)
    """The held-out splits that the user brought."""
    is_large: bool = False
    """A large corpus is sampled, and tokenised by the shard. A small one is read whole."""
    fingerprint: str = ""
    """Of the content, splits and weights. It stays the same if the files are copied."""
    cache_key: str = ""
    """Changes if any text may have, and not with the weights."""
    notes: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """Bytes as UTF-8 with line feeds, without the user's own held-out splits. An estimate if it is large."""
        return sum(strand.size for strand in self.strands)

    @property
    def files(self) -> list[str]:
        texts = [span.file for strand in (*self.strands, *self.own.values()) for span in strand.spans]
        return list(dict.fromkeys(texts + self.token_files))

    @property
    def token_files(self) -> list[str]:
        return [each.file for strand in (*self.strands, *self.own.values()) for each in strand.stretches]

    @property
    def points(self) -> int:
        """At how many places each strand is sampled and held out."""
        return max(_FEWEST_POINTS, POINTS // len(self.strands))

    def to_json(self) -> str:
        return json.dumps(self, default=vars)

    @classmethod
    def from_json(cls, text: str) -> "Corpus":
        def strand(name: str, weight: float | None, spans: list[Any], stretches: list[Any]) -> Strand:
            return Strand(name, weight, tuple(starmap(Span, spans)), tuple(starmap(Stretch, stretches)))

        saved = json.loads(text)
        strands = tuple(strand(**each) for each in saved.pop("strands"))
        own = {split: strand(**each) for split, each in saved.pop("own").items()}
        return cls(strands, own, notes=tuple(saved.pop("notes")), **saved)
