"""What the tasks that tune a pretrained transformers model share."""

from __future__ import annotations

import copy
import hashlib
import importlib
import json
import shutil
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from autotune.core.devices import Devices
from autotune.core.errors import InputError
from autotune.core.extras import missing, require
from autotune.data.examples import Examples
from autotune.data.holdout import Holdout, members
from autotune.data.locate import Source
from autotune.nn.footprint import Footprint
from autotune.tasks import hub
from autotune.tasks.anatomy import Anatomy, Traffic
from autotune.tasks.base import Blueprint, Request, Subject
from autotune.tasks.checkpoint import load_network, save_tuned
from autotune.tasks.sizes import Size
from autotune.techniques.catalogue import SLOTS
from autotune.techniques.stack import Stack
from autotune.techniques.tuning import Full, tuning_of

if TYPE_CHECKING:
    import torch

    from autotune.nn.tuned import Tuned
    from autotune.techniques.base import Roles

_USABLE_MEMORY = 0.75
_TRAINED_WEIGHT_BYTES = 22  # itself and a low-precision copy, its gradient and a buffer for that, Adam's moments
_LEAST_EXAMPLES = 8


def open_model(request: Request, task: str, example: str) -> tuple[str, Any, Any]:
    """The model's name, config and tokenizer. They are small, so a wrong name fails before any long download."""
    if request.model is None:
        raise InputError(f"--task {task} needs a model to start from. Add one, such as --model {example}.")
    if not request.sources:
        raise InputError(f"--task {task} needs your records. Add --data PATH.")
    for library in ("transformers", "peft"):
        require(library, f"--task {task}")
    hub.quieten()
    name = hub.resolved(request.model)
    config = hub.read_config(name)
    if Path(name).exists():
        hub.fetch_weights(name)
    if getattr(config, "quantization_config", None):
        raise InputError(f"--model {name} is already quantised. Give the original, with --set tuning=qlora.")
    if request.tokenizer:
        tokenizer = hub.read_tokenizer(hub.resolved(request.tokenizer), "--tokenizer")
    else:
        tokenizer = hub.read_tokenizer(name)
    return name, config, tokenizer


class Pretrained(Subject):
    auto_class: ClassVar[str]
    holdout: ClassVar[Holdout]
    traits = frozenset({"trainer", "pretrained"})
    packed: bool
    context: int

    def __init__(
        self, model: str, config: Any, tokenizer: Any, sources: Sequence[Source], examples: Examples, devices: Devices
    ) -> None:
        vocabulary = config.get_text_config().vocab_size
        if (largest := int(examples.tokens.max())) >= vocabulary:
            raise InputError(
                f"The tokenizer gives token {largest}, and {model} has only {vocabulary}. Use the model's own."
            )
        self.model, self.examples, self.devices = model, examples, devices
        self.fingerprint = examples.fingerprint
        self._weights = [source.weight for source in sources if source.weight]
        for source, pool in zip(sources, self.pools(), strict=False):
            if not len(pool):
                raise InputError(f"--data {source.name} has no records left to train on. Add some, or leave it out.")
        self.anatomy = Anatomy.of(hub.skeleton(self.auto_class, copy.deepcopy(config)))
        self.sizes = (Size(name=model, params=self.anatomy.weights),)
        if template := examples.facts.get("template"):
            tokenizer.chat_template = template
        self._files = _keep(examples.folder, config, tokenizer)
        self._checkpoint = hub.fetch_weights(model)

    def members(self, split: str) -> NDArray[np.int64]:
        return members(self.examples, self.holdout, split)

    def pools(self) -> list[NDArray[np.int64]]:
        """The training records: each source's if they have weights, and otherwise all as one."""
        train = self.members("train")
        sources = self.examples.column("source")[train]
        return [train[sources == number] for number in range(len(self._weights))] or [train]

    @property
    def pool_weights(self) -> list[float]:
        return self._weights or [1.0]

    @abstractmethod
    def traffic(self, seq_len: int) -> Traffic: ...

    @abstractmethod
    def wrap(self, network: Any) -> Tuned: ...

    def methods(self, seq_len: int, full_pays: bool) -> list[str]:
        """Those that fit the devices, the formula's first.

        LoRA learns as much as full tuning from small data, for two thirds of the FLOPs and almost no optimizer.
        """
        preferred = ["full", "lora"] if full_pays and self.devices.gpus else ["lora", "full"]
        names = [*preferred, *(entry.name for entry in SLOTS["tuning"] if entry.name not in preferred)]
        precision = "bf16" if self.devices.has_bf16 else "fp32"
        stacks = {name: Stack.of({"tuning": name, "precision": precision}) for name in names}
        fitting = [name for name, stack in stacks.items() if self._fits(stack, seq_len, True, self.devices.workers)]
        if fitting[:1] in (["lora"], ["full"]):
            return [name for name in fitting if name != "qlora"]  # with memory to spare it is only slower
        if why := tuning_of(stacks["qlora"]).unavailable(self.devices):
            raise InputError(f"{self.model} fits {self.devices.describe()} only in four bits, and {why}")
        return list(dict.fromkeys(["qlora", *fitting]))

    def footprint(self, blueprint: Blueprint) -> Footprint:
        return self._footprint(blueprint.stack, blueprint.seq_len, self.recomputes(blueprint))

    def recomputes(self, blueprint: Blueprint) -> bool:
        """Only when the smallest useful micro-batch would not fit otherwise: it costs a further forward pass."""
        return not self._fits(blueprint.stack, blueprint.seq_len, recompute=False)

    def _footprint(self, stack: Stack, seq_len: int, recompute: bool) -> Footprint:
        return self.anatomy.footprint(tuning_of(stack), self.traffic(seq_len), 2 if "bf16" in stack else 4, recompute)

    def _fits(self, stack: Stack, seq_len: int, recompute: bool, shards: int = 1) -> bool:
        cost = self._footprint(stack, seq_len, recompute)
        frozen = (cost.weights - cost.trained_weights) * cost.frozen_weight_bytes
        trained = cost.trained_weights * max(4, _TRAINED_WEIGHT_BYTES / shards)
        needed = frozen + trained + cost.activation_bytes * max(seq_len, _LEAST_EXAMPLES)
        return needed <= _USABLE_MEMORY * self.devices.memory_per_worker

    def load_libraries(self) -> None:
        import transformers

        hub.quieten()
        importlib.import_module("peft")
        if not missing("bitsandbytes"):
            importlib.import_module("bitsandbytes")  # peft loads it for any LoRA
        importlib.import_module("autotune.nn.tuned")
        hub.skeleton(self.auto_class, transformers.AutoConfig.from_pretrained(self._files))

    def build(self, blueprint: Blueprint, device: torch.device) -> torch.nn.Module:
        import torch

        stack, tuning = blueprint.stack, tuning_of(blueprint.stack)
        halved = "bf16" in stack and not isinstance(tuning, Full)
        config = hub.read_config(str(self._files))
        dtype = torch.bfloat16 if halved else torch.float32
        network = load_network(self.auto_class, self._checkpoint, config, dtype, device, tuning.quantised)
        if self.recomputes(blueprint) and network.supports_gradient_checkpointing:
            network.activation_checkpointing_enable({"use_reentrant": False, "early_stop": False})
            network.disable_input_require_grads()
        network = stack.adapt(network)
        for parameter in network.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        module: Any
        for module in network.modules():
            if halved and hasattr(module, "cast_input_dtype_enabled"):
                module.cast_input_dtype_enabled = False  # peft would copy each input to fp32, and autocast back
            if "dropout" not in stack:
                _stop_dropout(module)
        return self.wrap(network).train()

    def roles(self, model: torch.nn.Module) -> Roles:
        from torch import nn

        from autotune.nn.parts import new_head
        from autotune.nn.roles import parameter_roles

        plain = cast("Tuned", model).plain
        fresh = [plain.get_submodule(name) for name in new_head(plain)]
        return parameter_roles(model, plain.get_output_embeddings() or nn.ModuleList(fresh))

    def untouched(self, model: torch.nn.Module) -> AbstractContextManager[object]:
        # LoRA and adapters start as the identity. A prompt does not.
        return cast("Tuned", model).without_prompt()

    def saved_names(self, model: torch.nn.Module) -> Sequence[str]:
        tuned = cast("Tuned", model)
        added_only = tuned.network is not tuned.plain or any(
            ".adapter." in name for name, _ in model.named_parameters()
        )
        if added_only:
            return [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        return super().saved_names(model)

    def save(
        self, model: torch.nn.Module, weights: dict[str, torch.Tensor], blueprint: Blueprint, folder: Path
    ) -> None:
        own = {name.removeprefix("network."): each for name, each in weights.items()}
        about = {"base": self.model, "seq_len": blueprint.seq_len}
        shutil.copytree(self._files, folder, dirs_exist_ok=True)
        save_tuned(cast("Tuned", model).network, own, tuning_of(blueprint.stack), about, folder)


def _keep(beside: Path, config: Any, tokenizer: Any) -> Path:
    """Puts the config and tokenizer where workers can read them with no network."""
    about = json.dumps([config.to_dict(), hub.tokenizer_identity(tokenizer), tokenizer.special_tokens_map], default=str)
    folder = beside / f"model-{hashlib.sha256(about.encode()).hexdigest()[:16]}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.save_pretrained(partial)
            config.save_pretrained(partial)
            partial.replace(folder)
    return folder


def _stop_dropout(module: Any) -> None:
    import torch

    if isinstance(module, torch.nn.Dropout):
        module.p = 0.0
    for name, value in vars(module).items():
        if "dropout" in name and isinstance(value, float):
            setattr(module, name, 0.0)
