"""Gets a run's data ready without eating its budget."""

from autotune.api.request import Allowances
from autotune.api.run import Run
from autotune.core.units import format_count
from autotune.data.patience import Patience
from autotune.data.prepare import prepare
from autotune.data.sources import DEMO, Corpus, survey
from autotune.data.splits import require_splittable
from autotune.data.tokens import TokenStore

_MOST_SHARE = 0.3


def _patience(allowances: Allowances) -> Patience:
    return Patience(_MOST_SHARE * allowances.total.amount if allowances.total.is_time else None)


def read_corpus(sources: tuple[str, ...], allowances: Allowances) -> Corpus:
    corpus = survey(sources, _patience(allowances))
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
    store = prepare(corpus, tokenizer, _patience(run.allowances))
    run.display.say(f"Tokens: {format_count(store.train_tokens)} to train on, with the tokenizer {tokenizer}.")
    if not store.lossless:
        run.note(f"The tokenizer {tokenizer} alters the text, so bits per byte will look better than it is.")
    return store
