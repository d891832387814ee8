"""A command line with placeholders. Values go in as parts of arguments, and no shell ever sees them."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from autotune.core.errors import InputError, unknown

NAME = r"[^\W\d][\w.-]*"
OUT, PORT, SEED, GPUS = BUILT_IN = ("out", "port", "seed", "gpus")
# `{{name}}` stands for `{name}`. `${name}` is a shell's or Hydra's, and other braces, as in JSON, are only text.
_PLACEHOLDER = re.compile(rf"\{{(\{{{NAME}\}})\}}|(?<!\$)\{{({NAME})\}}")


def placeholders(command: Sequence[str]) -> set[str]:
    return {match[2] for argument in command for match in _PLACEHOLDER.finditer(argument) if match[2]}


def check(command: Sequence[str], needed: Collection[str], others: Collection[str] = ()) -> None:
    """A `needed` name that the command lacks would be searched or set to no effect."""
    used, known = placeholders(command), {*needed, *others, *BUILT_IN}
    if strange := used - known:
        raise InputError(
            f"{unknown('placeholder', min(strange), known)} Add it to --space, or write {{{{{min(strange)}}}}} to pass "
            "it as it is."
        )
    if unused := [name for name in needed if name not in used]:
        raise InputError(f"The command never uses {unused[0]}. Put {{{unused[0]}}} in its arguments, or drop it.")


def check_conditional(command: Sequence[str], names: Collection[str]) -> None:
    """`fill` leaves out the whole argument of such a parameter."""
    for argument in command:
        used = placeholders([argument])
        if (found := used.intersection(names)) and (len(used) > 1 or len(argument.split()) > 1):
            raise InputError(f"{min(found)} has a condition, so it needs an argument of its own. Split {argument!r}.")


def with_own_port(command: Sequence[str]) -> list[str]:
    """Trials that run side by side would otherwise all meet at the launcher's default port."""
    words, program = list(command), Path(command[0]).name
    if program == "deepspeed" and not any(each.startswith("--master_port") for each in words):
        words.insert(1, f"--master_port={{{PORT}}}")
    if [program, *words[1:2]] == ["accelerate", "launch"] and not any("process_port" in each for each in words):
        words.insert(2, f"--main_process_port={{{PORT}}}")
    return words


def fill(command: Sequence[str], values: Mapping[str, object]) -> list[str]:
    """An argument is left out, with the option before it, if it needs a parameter whose condition does not hold."""
    filled: list[str] = []
    for before, argument in zip(["", *command], command, strict=False):
        is_alone = bool(_PLACEHOLDER.fullmatch(argument))
        if placeholders([argument]) - values.keys():
            if is_alone and re.fullmatch(r"--?[\w.-]+", before):
                filled.pop()
        elif (text := _PLACEHOLDER.sub(lambda match: match[1] or str(values[match[2]]), argument)) or not is_alone:
            filled.append(text)  # so a parameter with the values "" and "--amp" is a switch
    return filled
