"""Fits a batch to the ranks and their memory."""

import math

from autotune.core.devices import Devices
from autotune.core.layout import Layout
from autotune.cost.memory import tokens_that_fit
from autotune.nn.footprint import Footprint
from autotune.search.system import System
from autotune.space.dimensions import Dimensions


def lay_out(
    footprint: Footprint, batch_tokens: float, system: System, space: Dimensions, devices: Devices, memory: float
) -> Layout | None:
    """The layout whose batch is nearest, at the lowest ZeRO stage that fits. None if there is none."""
    seq_len, micro = footprint.seq_len, space.count("layout.micro_batch")
    rows = max(1, round(batch_tokens / seq_len / system.ranks))
    allowed = space.ranges.get("batch_tokens")
    if allowed:
        row_tokens = seq_len * system.ranks
        rows = max(1, min(max(rows, math.ceil(allowed.low / row_tokens)), math.floor(allowed.high / row_tokens)))
    for zero in [system.zero] if "layout.zero" in space.pins else range(system.zero, 4):
        fitting = tokens_that_fit(footprint, system.ranks, zero, memory) // seq_len
        if fitting < (micro or 1):
            continue
        most = micro or max(1, int(min(fitting, system.micro_tokens // seq_len)))
        if micro:
            accumulation = max(1, round(rows / micro))
        elif allowed or "batch_tokens" in space.pins:
            accumulation = next(n for n in range(math.ceil(rows / most), rows + 1) if rows % n == 0)
        else:
            accumulation = math.ceil(rows / most)
        layout = Layout(
            device=devices.kind,
            dp=system.ranks,
            threads=system.threads,
            zero=zero,
            micro_batch=micro or round(rows / accumulation),
            grad_accum=accumulation,
        )
        real = layout.sequences * seq_len
        if allowed and not (real in allowed.values if allowed.values else allowed.low <= real <= allowed.high):
            return None
        return layout if space.count("batch_tokens") in (None, real) else None
    return None
