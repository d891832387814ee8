"""Makes a block's activations again in the backward pass, instead of keeping them."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

_PRODUCTS = (
    "mm",
    "addmm",
    "_scaled_mm",
    "_grouped_mm",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


def recompute(block: nn.Module, keep_products: bool) -> None:
    plain = block.forward
    # ZeRO-3 empties a weight once it is used, which the check of shapes would take for a difference.
    options: dict[str, Any] = {"use_reentrant": False, "early_stop": False, "determinism_check": "none"}
    if keep_products:
        kept = [getattr(torch.ops.aten, name).default for name in _PRODUCTS]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, kept)

    def forward(*given: Any, **named: Any) -> Any:
        run = partial(plain, **named)
        return checkpoint(run, *given, **options) if torch.is_grad_enabled() else run(*given)

    block.forward = forward
