"""Scores a saved model."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from autotune.api.request import PathLike, Paths, read_sources
from autotune.core.devices import find_devices
from autotune.core.errors import InputError
from autotune.data.prepare import encode_blocks
from autotune.data.sources import survey
from autotune.data.splits import split_blocks
from autotune.data.tokens import HeldOut
from autotune.recipe.model import Recipe

_BLOCKS_AT_ONCE = 1024
_TOKENS_AT_ONCE = 8192


@dataclass(frozen=True)
class Evaluation:
    metric: str
    value: float
    split: str
    """`test` for the run's own corpus, `all` for any other text."""
    bytes: int
    notes: tuple[str, ...]


def evaluate(run: PathLike, *, data: Paths = None, gpus: int | None = None) -> Evaluation:
    """Bits per byte on all of `data`; or on the test split, if `data` is what the model was trained on."""
    folder, devices = Path(run).expanduser(), find_devices(gpus)
    if not folder.is_dir():
        raise InputError(f"{run} is not a folder. Give the folder of a finished run.")
    home = folder if (folder / "recipe.yaml").is_file() or (folder / "model").is_dir() else folder.absolute().parent
    trained_on = Recipe.load(home).data if (home / "recipe.yaml").is_file() else None
    if data is None and trained_on is None:
        raise InputError(f"{run} has no recipe.yaml to say what it was trained on. Give --data.")
    corpus = survey(trained_on.sources if data is None and trained_on else read_sources(data))
    own = trained_on is not None and trained_on.fingerprint == corpus.fingerprint
    if data is None and not own:
        raise InputError("The run's data has changed since it was trained, so its test split is gone. Give --data.")

    import torch

    from autotune.nn.scoring import total_bits
    from autotune.tasks.saved import load_model

    device = torch.device("cuda" if devices.gpus and torch.cuda.is_available() else "cpu")
    model = load_model(folder).to(device)
    seq_len, vocabulary = model.architecture.seq_len, model.vocabulary
    encoded = encode_blocks((block for block in split_blocks(corpus) if block.split == "test" or not own), vocabulary)
    bits, size = 0.0, 0
    while pieces := list(itertools.islice(encoded, _BLOCKS_AT_ONCE)):
        piece_bytes = sum(len(block.text) for block, _ in pieces)
        text = HeldOut.join([ids for _, ids in pieces], piece_bytes, vocabulary.end_id)
        bits += total_bits(model, *text.windows(seq_len), max(1, _TOKENS_AT_ONCE // seq_len), device)
        size += piece_bytes
    return Evaluation("bits_per_byte", bits / size, "test" if own else "all", size, corpus.notes)
