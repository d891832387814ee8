"""Gets a run's data ready without eating its budget."""

import time
from collections.abc import Callable

from autotune.api.request import Allowances
from autotune.api.run import Run
from autotune.core.errors import InputError
from autotune.core.units import format_count, format_duration
from autotune.data.prepare import prepare
from autotune.data.sources import DEMO, Corpus, survey
from autotune.data.splits import require_splittable
from autotune.data.tokens import TokenStore

_MOST_SHARE = 0.3
_SECONDS_BEFORE_JUDGING = 2.0


def within_budget(allowances: Allowances) -> Callable[[float], None]:
    """A progress callback that gives up as soon as a pass over the data looks too slow for the budget."""
    first: list[tuple[float, float]] = []

    def check(done: float) -> None:
        now = time.monotonic()
        if not first:
            first.append((now, done))
        elapsed, gained = now - first[0][0], done - first[0][1]
        if allowances.total.is_time and elapsed > _SECONDS_BEFORE_JUDGING and gained > 0:
            needed = elapsed / gained
            if needed > _MOST_SHARE * allowances.total.amount:
                raise InputError(
                    f"A pass over this data takes about {format_duration(needed)}, too much of a budget of "
                    f"{allowances.total.describe()}. Raise --budget, give less --data, or use --tokenizer bytes."
                )

    return check


def read_corpus(sources: tuple[str, ...], allowances: Allowances) -> Corpus:
    corpus = survey(sources, within_budget(allowances))
    require_splittable(corpus)
    return corpus


def prepare_data(run: Run, sources: tuple[str, ...], corpus: Corpus, tokenizer: str) -> TokenStore:
    """Its first line of output says what the run works on, and with what."""
    run.ledger.enter("data")
    what = ", ".join(sources) or DEMO
    run.display.say(
        f"Using {what}: {len(corpus.files)} file(s), {format_count(corpus.size)} bytes. "
        f"Budget: {run.allowances.total.describe()} on {run.devices.describe()}."
    )
    for note in corpus.notes:
        run.note(note)
    store = prepare(corpus, tokenizer, within_budget(run.allowances))
    run.display.say(f"Tokens: {format_count(store.train_tokens)} to train on, with the tokenizer {tokenizer}.")
    if not store.lossless:
        run.note(f"The tokenizer {tokenizer} alters the text, so bits per byte will look better than it is.")
    return store
