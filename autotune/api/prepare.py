"""Tokenises a corpus ahead of time, so that no run's budget goes on it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console

from autotune.api.corpus import choose_tokenizer, describe_corpus, flops_of
from autotune.api.request import BudgetLike, Columns, PathLike, Paths, read_columns, read_sources
from autotune.core.budget import parse_budget
from autotune.core.devices import Gpu, find_devices
from autotune.core.units import format_duration
from autotune.data.prepare import begin, prepared_tokenizer, remember, require_tokenizer
from autotune.data.shards import Progress
from autotune.data.sources import Corpus, survey
from autotune.data.splits import require_splittable
from autotune.data.vocabulary import check_tokenizer

_USUAL_BUDGET = "1h"
_ANY_GPU = Gpu("", "", 0, 0)
_SECONDS_BETWEEN_REPORTS = 10.0


@dataclass(frozen=True)
class Prepared:
    tokenizer: str
    vocab_size: int
    train_tokens: int
    fingerprint: str
    folder: Path
    """In the cache. It holds the tokenizer's files."""
    notes: tuple[str, ...]


def prepare(
    *,
    data: Paths = None,
    tokenizer: PathLike | None = None,
    budget: BudgetLike | None = None,
    columns: Columns = (),
    quiet: bool = False,
) -> Prepared:
    """Goes on from where an earlier call stopped. A later run on this data takes this tokenizer by default.

    `budget` is that run's, and only sizes the vocabulary.
    """
    console = Console(stderr=True, quiet=quiet, soft_wrap=True, markup=False, highlight=False, force_jupyter=False)
    flops, sources = _flops(_USUAL_BUDGET if budget is None else budget), read_sources(data)
    corpus = survey(sources, columns=read_columns(columns))
    require_splittable(corpus)
    named = str(tokenizer) if tokenizer is not None else prepared_tokenizer(corpus) if budget is None else None
    require_tokenizer(corpus, named)
    name = choose_tokenizer(flops, corpus.size) if named is None else check_tokenizer(named)
    console.print(f"Preparing {describe_corpus(sources, corpus)}, with the tokenizer {name}.")
    store = begin(corpus, name)
    remember(corpus, store)
    store.wait_for(on_progress=_reporter(corpus, console.print))
    notes = (*corpus.notes, *store.notes())
    return Prepared(store.tokenizer, store.vocab_size, store.train_tokens, store.fingerprint, store.folder, notes)


def _flops(given: BudgetLike) -> float:
    budget, devices = parse_budget(given), find_devices()
    if budget.unit == "gpu_hours":  # which say enough on a machine with no GPU
        devices = replace(devices, gpus=(_ANY_GPU,))
    return flops_of(budget.on(len(devices.gpus)), devices)


def _reporter(corpus: Corpus, say: Callable[[str], None]) -> Callable[[Progress], None]:
    began = said = time.monotonic()
    first: int | None = None

    def report(progress: Progress) -> None:
        nonlocal said, first
        now, done = time.monotonic(), sum(each.size for each in progress.strands)
        first = done if first is None else first
        if now - said >= _SECONDS_BETWEEN_REPORTS and done > first:
            said, left = now, (now - began) * max(0, corpus.size - done) / (done - first)
            say(f"Tokenised {min(0.99, done / corpus.size):.0%}; about {format_duration(left)} left.")

    return report
