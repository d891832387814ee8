"""Runs a recipe as it stands, or rescaled to another budget, other devices or other data."""

import time
from dataclasses import replace

from autotune.api.corpus import prepare_data, read_corpus
from autotune.api.request import (
    Allowances,
    Assignments,
    BudgetLike,
    PathLike,
    Paths,
    check_folder,
    read_seed,
    read_sources,
)
from autotune.api.result import Result
from autotune.api.run import Run
from autotune.api.stages import Sizer, commit, train_final
from autotune.cluster.embedded import usable_devices
from autotune.core.budget import parse_budget
from autotune.core.devices import Devices
from autotune.core.errors import InputError
from autotune.cost.flops import affordable_steps
from autotune.data.tokens import TokenStore
from autotune.data.vocabulary import check_tokenizer
from autotune.recipe.model import Data, Recipe
from autotune.search.planner import Planner
from autotune.search.system import first_system
from autotune.space.formula import DIALS, Formula
from autotune.space.space import Space, flatten, read_space


def train(
    recipe: Recipe | PathLike,
    *,
    budget: BudgetLike | None = None,
    data: Paths = None,
    gpus: int | None = None,
    cpus: int | None = None,
    set: Assignments = (),
    out: PathLike | None = None,
    seed: int | None = None,
    quiet: bool = False,
    _started: float | None = None,
) -> Result:
    """Train a recipe, given as an object, a file or a run folder. What is not given is the recipe's own."""
    started = _started or time.monotonic()
    given = recipe if isinstance(recipe, Recipe) else Recipe.load(str(recipe))
    given = given if seed is None else given.replace(seed=read_seed(seed))
    devices, same_devices = _devices(given, gpus, cpus)
    allowances = Allowances.read(given.budget if budget is None else budget, None, devices)
    pinned = read_space(None, set)
    sources = given.data.sources if data is None else read_sources(data)
    folder, corpus = check_folder(out), read_corpus(sources, allowances)
    described = Data(sources=sources, tokenizer=check_tokenizer(given.data.tokenizer), fingerprint=corpus.fingerprint)
    changes = {
        "the budget": allowances.given != parse_budget(given.budget),
        "the devices": not same_devices,
        "the data": given.data.fingerprint not in ("", corpus.fingerprint),
        "the settings": bool(pinned.pins or pinned.narrowed),
    }
    changed = [name for name, differs in changes.items() if differs]
    space = _keeping(given, pinned, scale_too=changed == ["the settings"])
    if changed:
        first_system(devices, space)
    run = Run(allowances, devices, folder, started, quiet)

    def work() -> None:
        store = prepare_data(run, sources, corpus, described.tokenizer)
        final = None if changed else _as_it_stands(run, given.replace(data=described), store)
        with run.workers() as pool:
            run.wait_for(pool)
            if final is None:
                planner = Planner(store, described, devices, space, Formula.through(given), run.timed, given.seed)
                if given.model.vocab_size == planner.shapes[0].vocab_size and "params" in space.pins:
                    planner.shapes.insert(0, given.model)  # it may have been edited to a shape off the dial
                final = _rescaled(run, Sizer(run, pool, planner), planner)
                run.note(f"Rescaled for a change in {' and '.join(changed)}: {differences(given, final)}.")
            commit(run, final)
            train_final(run, pool, final, store, run.ledger.left - run.closing)

    return run.execute(work)


def _devices(recipe: Recipe, gpus: int | None, cpus: int | None) -> tuple[Devices, bool]:
    """The devices to use, and whether they are the recipe's own. Unless told otherwise, they are."""
    layout = recipe.layout
    on_gpus = layout.device == "cuda"
    devices = usable_devices(0 if gpus is None and not on_gpus else gpus, cpus)
    if on_gpus and gpus is None and not devices.gpus:
        raise InputError(
            f"This recipe needs {layout.dp} GPU(s), and this machine has none. Pass --gpus 0 to rescale it for CPUs."
        )
    have, need = (len(devices.gpus), layout.dp) if on_gpus else (devices.cpus, layout.dp * layout.threads)
    enough = (
        have >= need if (gpus if on_gpus else cpus) is None else need <= have < need + (1 if on_gpus else layout.dp)
    )
    if devices.kind != layout.device or not enough or layout.dp > devices.workers or recipe.stack.unavailable(devices):
        return devices, False
    if on_gpus:
        return replace(devices, gpus=devices.gpus[:need]), True
    return replace(devices, cpus=need), True


def _keeping(recipe: Recipe, pinned: Space, scale_too: bool) -> Space:
    """What the user does not set stays: the techniques that loss decides and, if asked, size and dials."""
    by_speed = Space().choices(by_speed=True)
    kept = {name: value for name, value in recipe.techniques.items() if name not in by_speed}
    if scale_too:
        kept |= {"params": recipe.model.params, **{name: getattr(recipe, name) for name in DIALS}}
        # A batch has to divide anew after these change, and a rate belongs to its optimizer.
        if not pinned.pins.keys().isdisjoint({"seq_len", "layout.dp", "layout.micro_batch"}):
            del kept["batch_tokens"]
        if pinned.pins.get("optimizer", kept["optimizer"]) != kept["optimizer"]:
            del kept["lr"], kept["weight_decay"]
    return Space(kept | pinned.pins)


def _as_it_stands(run: Run, recipe: Recipe, store: TokenStore) -> Recipe:
    if recipe.model.vocab_size < store.vocab_size:
        raise InputError(
            f"model.vocab_size is {recipe.model.vocab_size}, but the tokenizer has {store.vocab_size} tokens. Raise it."
        )
    if recipe.seq_len >= store.train_tokens:
        raise InputError(f"seq_len is {recipe.seq_len}, but the data has {store.train_tokens} tokens. Lower it.")
    if recipe.forecast and not recipe.forecast_holds:
        run.note("The recipe has been edited since its forecast was made, so the forecast is dropped.")
        recipe = recipe.with_forecast(None)
    if not run.timed and (steps := affordable_steps(recipe, store, run.ledger.left)) < recipe.steps:
        run.note(f"The budget pays for {steps} of the recipe's {recipe.steps} steps; the schedule is fitted to those.")
        return recipe.replace(steps=steps, tokens=steps * recipe.batch_tokens, forecast=None)
    return recipe


def _rescaled(run: Run, sizer: Sizer, planner: Planner) -> Recipe:
    def allowance() -> float:
        return run.ledger.left - run.closing

    sizer.measure(allowance())
    shape = planner.final_shape(allowance())
    sizer.confirm(shape, {}, allowance())
    return sizer.final_recipe(shape, {}, allowance(), run.allowances.given)


def differences(old: Recipe, new: Recipe) -> str:
    before, after = (flatten(each.model_dump(exclude={"forecast", "data", "steps"})) for each in (old, new))
    changed = [f"{name} {before[name]} -> {value}" for name, value in after.items() if before.get(name, value) != value]
    return ", ".join(changed) or "nothing needed to change"
