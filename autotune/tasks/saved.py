"""A trained language model on disk, and in use."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from autotune.core.errors import InputError
from autotune.data.vocabulary import Vocabulary, load_vocabulary
from autotune.nn.architecture import Architecture
from autotune.nn.decoder import Decoder

FORMAT = 1


class LanguageModel(Decoder):
    """A torch module from token ids to logits, with its tokenizer."""

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__(architecture)
        self.vocabulary = vocabulary
        self.tokenizer = vocabulary.tokenizer

    @torch.no_grad()
    def generate(
        self, prompt: str = "", max_tokens: int = 100, temperature: float = 0.8, seed: int | None = None
    ) -> str:
        """The prompt and its continuation. A temperature of zero always takes the likeliest token."""
        device, size, end_id = self.head.weight.device, self.vocabulary.size, self.vocabulary.end_id
        generator = None if seed is None else torch.Generator(device).manual_seed(seed)
        ids = self.vocabulary.encode([prompt.encode()])[0].tolist()
        for _ in range(max_tokens):
            context = torch.tensor([(ids or [end_id])[-self.architecture.seq_len :]], device=device)
            logits = self(context)[0, -1, :size]
            if temperature > 0:
                token = int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator))
            else:
                token = int(logits.argmax())
            if token == end_id:
                break
            ids.append(token)
        return self.vocabulary.decode(ids)


def save_model(weights: dict[str, torch.Tensor], architecture: Architecture, tokens: Path, folder: Path) -> None:
    """The folder appears whole or not at all."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    save_file(weights, partial / "model.safetensors")
    config = {"format": FORMAT, "architecture": asdict(architecture)}
    (partial / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    shutil.copymode(partial / "config.json", partial / "model.safetensors")  # safetensors writes it owner-only
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokens / name, partial / name)
    partial.replace(folder)


def load_model(run: str | Path) -> LanguageModel:
    """The model in a run folder, or in a copy of its `model` folder, on the CPU and ready to use."""
    path = Path(run).expanduser()
    folder = path / "model" if (path / "model").is_dir() else path
    if not (folder / "model.safetensors").is_file():
        raise InputError(f"There is no saved model in {run}. Give the folder of a finished run.")
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        if config["format"] > FORMAT:
            raise InputError(f"{folder} has model format {config['format']}, newer than {FORMAT}. Upgrade autotune.")
        architecture = Architecture(**config["architecture"])
        weights = load_file(folder / "model.safetensors")
    except (OSError, KeyError, TypeError, json.JSONDecodeError, SafetensorError) as error:
        raise InputError(f"{folder} is not a whole autotune model ({error!r}). Copy it again.") from None
    with torch.random.fork_rng(devices=[]):
        model = LanguageModel(architecture, load_vocabulary(str(folder)))
    if architecture.tied:
        weights["head.weight"] = weights["embedding.weight"]
    model.load_state_dict(weights)
    return model.eval()
