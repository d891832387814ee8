from dataclasses import asdict

from autotune.cli import options
from autotune.cli.output import JsonFlag, print_json


def command(run: str, /, *, data: options.Data = None, gpus: options.Gpus = None, json: JsonFlag = False) -> None:
    """Score a saved model: on the test split of its own data, or on all of any other text.

    Parameters
    ----------
    run
        The folder of a finished run.
    """
    given = options.with_defaults(locals(), except_for=("data",))

    from autotune.api.evaluate import evaluate

    as_json = given.pop("json", False)
    score = evaluate(**given)
    if as_json:
        print_json(asdict(score))
        return
    text = "the test split" if score.split == "test" else "all the text"
    print(f"{score.value:.4f} bits per byte on {text} ({score.bytes:,} bytes)", *score.notes, sep="\n")
