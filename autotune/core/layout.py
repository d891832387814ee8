"""How a run is spread over devices. A layout changes speed and memory, never the maths."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Layout(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    device: Literal["cpu", "cuda"] = "cpu"
    dp: int = Field(1, ge=1, description="data-parallel ranks")
    threads: int = Field(1, ge=1, description="CPU threads in each rank")
    zero: int = Field(0, ge=0, le=3)
    micro_batch: int = Field(ge=1, description="sequences in one rank's forward pass")
    grad_accum: int = Field(1, ge=1)

    @property
    def sequences(self) -> int:
        """Sequences in one optimizer step, over all ranks."""
        return self.dp * self.micro_batch * self.grad_accum

    def describe(self) -> str:
        unit = "GPU" if self.device == "cuda" else "CPU rank"
        ranks = f"{self.dp} {unit}{'s' if self.dp > 1 else ''}"
        if self.device == "cpu" and self.threads > 1:
            ranks += f" of {self.threads} threads"
        return f"{ranks}, ZeRO-{self.zero}, micro-batch {self.micro_batch} x {self.grad_accum}"
