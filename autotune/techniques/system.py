"""Techniques that change speed and memory. They are chosen by measuring speed, not loss."""

from typing import Any, ClassVar

from autotune.core.devices import Devices
from autotune.core.layout import Layout
from autotune.techniques.base import Technique

# DeepSpeed allocates its buckets whole, and its default is 2 GB each.
_BUCKET_ELEMENTS = {"cpu": 2_000_000, "cuda": 100_000_000}


class Precision(Technique):
    family, slot, chosen_by_speed = "system", "precision", True
    float32_products: ClassVar[str] = "highest"

    def activate(self) -> None:
        import torch

        torch.set_float32_matmul_precision(self.float32_products)


class Fp32(Precision):
    """Everything in 32-bit floats."""

    name, in_formula = "fp32", True


class Tf32(Precision):
    """32-bit storage, with matrix products rounded to 10 bits of mantissa on tensor cores."""

    name, float32_products = "tf32", "high"

    def unavailable(self, devices: Devices) -> str | None:
        return None if devices.gpus and devices.has_bf16 else "it needs an NVIDIA GPU from Ampere on"


class Bf16(Precision):
    """Matrix products in bfloat16 through autocast. Weights, gradients and the loss stay in fp32."""

    name = "bf16"

    def unavailable(self, devices: Devices) -> str | None:
        return None if devices.has_bf16 else "it needs a GPU from Ampere on, or a CPU with bfloat16 instructions"

    def deepspeed(self, layout: Layout) -> dict[str, Any]:
        # With no module listed, gradients are summed in fp32 and every layout gives the same update.
        return {"torch_autocast": {"enabled": True, "dtype": "bfloat16", "lower_precision_safe_modules": []}}


class SystemSetting(Technique):
    family, always, chosen_by_speed = "system", True, True


class Accumulation(SystemSetting):
    """Sum the gradients of several micro-batches, so a batch need not fit in memory at once."""

    name, settings = "accumulation", ("layout.micro_batch",)

    def deepspeed(self, layout: Layout) -> dict[str, Any]:
        return {
            "train_micro_batch_size_per_gpu": layout.micro_batch,
            "gradient_accumulation_steps": layout.grad_accum,
        }


class DataParallel(SystemSetting):
    """Give each rank a share of the batch and average their gradients."""

    name, settings = "data_parallel", ("layout.dp",)

    def deepspeed(self, layout: Layout) -> dict[str, Any]:
        return {"train_batch_size": layout.sequences}


class Zero(SystemSetting):
    """Shard optimizer state (stage 1), gradients too (2), and weights too (3) over the ranks."""

    name, settings = "zero", ("layout.zero",)

    def deepspeed(self, layout: Layout) -> dict[str, Any]:
        bucket = _BUCKET_ELEMENTS[layout.device]
        sharding = {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket} if layout.zero else {}
        return {"zero_optimization": {"stage": layout.zero, **sharding}}


class MemoryMappedTokens(Technique):
    """Tokenise once into a cache, and read batches straight from the mapped file."""

    name, family, always, searched = "memory_mapped_tokens", "system", True, False
