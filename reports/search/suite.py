"""The tasks on which the search is judged. Each was chosen before the search had run on it."""

from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

from autotune.tasks.lm.stock import CpuDefaults

_FASHION = "/usr/share/datasets/fashion-mnist"
_OWN = Path(__file__).with_name("own_tasks.py")
_HEADERS = distribution("torch").locate_file("torch/include/torch/csrc")


class SuiteTask(NamedTuple):
    about: str
    seconds: int
    options: str
    """`{data}` stands for the folder of the benchmarks' data."""
    is_held_out: bool = False
    """No constant of the search may be chosen with this task's results in view."""


SUITE = {
    "books": SuiteTask("the decoder on novels", 120, "--data {data}/text/books"),
    "headers": SuiteTask("the decoder on torch's C++ headers", 120, f"--data {_HEADERS}", True),
    "banking77": SuiteTask(
        "MiniLM fine-tuned on banking77",
        180,
        "--task classify --model sentence-transformers/all-MiniLM-L6-v2 --data {data}/finetune/banking77/train.csv "
        "--data test={data}/finetune/banking77/test.csv",
    ),
    "dolly": SuiteTask(
        "distilgpt2 fine-tuned on dolly",
        240,
        "--task finetune --model distilbert/distilgpt2 --data {data}/finetune/dolly",
        True,
    ),
    "fashion": SuiteTask("a convnet on Fashion-MNIST", 120, f"--task image --data {_FASHION}"),
    "autoencoder": SuiteTask("an MLP autoencoder", 90, f"--task {_OWN}:Autoencoder --data {_FASHION}"),
    "modular_sum": SuiteTask("a transformer whose loss stays flat at first", 90, f"--task {_OWN}:ModularSum"),
    "next_byte": SuiteTask("a GRU on novels", 90, f"--task {_OWN}:NextByte --data {{data}}/text/books"),
    "inpainter": SuiteTask("a convnet that fills in images", 90, f"--task {_OWN}:Inpainter --data {_FASHION}", True),
}

_GPT2 = {"norm": "layernorm", "mlp": "gelu", "positions": "learned", "tied_embeddings": True, "clipping": True}
_GPT2 |= {"qk_norm": False, "bias_free": False, "zero_init": False, "optimizer": "adamw", "schedule": "cosine"}
_GPT2 |= dict.fromkeys(CpuDefaults.extras, False)
_COMMAND = ("-m", "autotune")
TUNERS, SHARES = {"tpe": "TPE and ASHA", "cfo": "FLAML's CFO"}, (0.05, 0.2)
CONTENDERS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "search": (_COMMAND, ()),
    "no-search": (_COMMAND, ("--no-search",)),
    "gpt2": (_COMMAND, ("--no-search", *(f"--set={name}={value}" for name, value in _GPT2.items()))),
    **{
        f"{tuner} {share:.0%}": (("-m", "reports.search.rivals.command", tuner, str(share)), ())
        for tuner in TUNERS
        for share in SHARES
    },
}
"""The program, and its further options."""

SPOILT = ("books", "autoencoder")
WRONG = (("lr", 10.0), ("lr", 0.1), ("params", 1 / 16), ("batch_tokens", 4.0))
"""Factors that spoil a rule. Size trades against tokens, so a sixteenth of its rule gives a quarter of the size."""
LONG = ("books", 2700)
