"""The choices that speed decides: ranks, ZeRO stage, micro-batch, precision and kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from autotune.core.devices import Devices
from autotune.core.errors import InputError
from autotune.core.layout import Layout
from autotune.space.dimensions import Dimensions
from autotune.techniques.catalogue import SLOTS
from autotune.techniques.stack import Stack, Value

_SHORTEST, _LONGEST = 16, 8192
_MICRO_TOKENS = {"cpu": 4096, "cuda": 65536}


@dataclass(frozen=True)
class System:
    """Unlike a layout, it holds for a model and batch of any size."""

    ranks: int
    threads: int
    zero: int = 0
    """The lowest stage; a model that does not fit takes a higher one."""
    micro_tokens: int = _MICRO_TOKENS["cuda"]
    techniques: Mapping[str, Value] = field(default_factory=dict)


def kernel_options(devices: Devices, space: Dimensions) -> dict[str, list[Value]]:
    """The techniques chosen by speed that these devices can run, each slot's likeliest first."""
    available = {}
    for name, options in space.choices(by_speed=True).items():
        reasons = {option: Stack.of({name: option}).unavailable(devices) for option in options}
        usable = [option for option, reason in reasons.items() if not reason]
        if not usable:
            raise InputError(f"{reasons[options[0]]}. Leave {name} unset.")
        # A slot lists its plainest entry first and the one that needs most of the hardware last.
        order = [entry.name for entry in SLOTS.get(name, ())]
        available[name] = sorted(usable, key=lambda option: -order.index(str(option))) if order else usable
    return available


def system_on(ranks: int, devices: Devices, system: System) -> System:
    """On CPUs, fewer ranks each take more of the cores."""
    sharers = devices.workers if devices.gpus else ranks
    return replace(system, ranks=ranks, threads=max(1, devices.cpus // sharers))


@lru_cache(maxsize=64)
def whole_lengths(batch_tokens: int, rows: int) -> list[int]:
    """The usual sequence lengths at which a batch is a multiple of so many sequences."""
    return [length for length in range(_SHORTEST, _LONGEST + 1) if batch_tokens % (rows * length) == 0]


def _ranks_for_batch(devices: Devices, space: Dimensions) -> int:
    pinned, batch, seq_len = (space.count(name) for name in ("layout.dp", "batch_tokens", "seq_len"))
    rows, most = space.count("layout.micro_batch") or 1, pinned or devices.workers
    allowed = space.ranges.get("batch_tokens")
    if allowed and allowed.values and not pinned and not devices.gpus:
        return max(ranks for ranks in range(1, most + 1) if all(each % ranks == 0 for each in allowed.values))
    # Fewer CPU ranks take more threads each, but a GPU that is left out stands idle.
    for ranks in [most] if pinned or devices.gpus else range(most, 0, -1):
        if not batch or (batch % (ranks * rows * seq_len) == 0 if seq_len else whole_lengths(batch, ranks * rows)):
            return ranks
    multiple = (most if pinned or devices.gpus else 1) * rows * (seq_len or 128)
    raise InputError(
        f"batch_tokens {batch} does not divide into whole sequences for every rank. "
        f"Use a multiple of {multiple}, such as {max(1, round((batch or 0) / multiple)) * multiple}."
    )


def first_system(devices: Devices, space: Dimensions) -> System:
    """The system to measure first. Raises InputError if the pinned settings cannot hold together."""
    pinned = space.count("layout.dp")
    if pinned and pinned > devices.workers:
        raise InputError(
            f"layout.dp is {pinned}, but {devices.describe()} run at most {devices.workers} rank(s). Lower it."
        )
    ranks = _ranks_for_batch(devices, space)
    kernels = {name: options[0] for name, options in kernel_options(devices, space).items()}
    zero = space.count("layout.zero") or 0
    if conflict := Stack.of(space.starting_point() | kernels).conflict(Layout(dp=ranks, zero=zero, micro_batch=1)):
        raise InputError(f"{conflict}.")
    return system_on(ranks, devices, System(ranks, 1, zero, _MICRO_TOKENS[devices.kind], kernels))
