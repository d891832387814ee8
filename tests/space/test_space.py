import pytest

from autotune.core.errors import InputError
from autotune.space.formula import DIALS, Formula, choose_tokenizer
from autotune.space.space import read_space
from tests.support import make_recipe


def test_settings_read_the_same_from_the_command_line_and_from_python():
    typed = read_space(None, ["params=1.5M", "lr=3e-4", "layout.zero=2", "qk-norm=off", "optimizer = AdamW"])
    coded = read_space(
        None, {"params": 1.5e6, "lr": 3e-4, "layout": {"zero": 2}, "qk_norm": False, "optimizer": "adamw"}
    )
    assert typed == coded
    assert typed.pins == {"params": 1_500_000, "lr": 3e-4, "layout.zero": 2, "qk_norm": False, "optimizer": "adamw"}


def test_a_file_narrows_and_set_wins_over_it(tmp_path):
    (tmp_path / "space.yaml").write_text("mlp: [gelu, swiglu]\nschedule: [cosine, linear]\nlr: 1e-3\n")
    space = read_space(tmp_path / "space.yaml", ["schedule=wsd"])
    assert (space.options("mlp"), space.options("schedule"), space.pins["lr"]) == (("gelu", "swiglu"), ("wsd",), 1e-3)


def test_a_techniques_parameter_selects_the_technique():
    assert read_space(None, ["adamw.beta2=0.99"]).options("optimizer") == ("adamw",)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["batch_size=64"], "'batch_tokens'"),
        (["learning_rate=1"], "'lr'"),
        (["zero=1"], "'layout.zero'"),
        (["muon=true"], "optimizer=muon"),
        (["lr"], "NAME=VALUE"),
        (["lr=-1"], "number from"),
        (["layout.zero=1.5"], "whole number"),
        (["qk_norm=maybe"], "neither true nor false"),
        (["wsd.decay=0.3", "schedule=cosine"], "no effect"),
    ],
)
def test_bad_settings_name_their_mend(given, message):
    with pytest.raises(InputError, match=message):
        read_space(None, given)


def test_the_formula_through_a_recipe_gives_that_recipe_at_its_own_scale():
    recipe = make_recipe(tokens=1_000_000)
    formula, settings = Formula.through(recipe), dict(recipe.techniques)
    for name in DIALS:
        settings[name] = formula.value(name, recipe.model.params, 1e6, settings)
        assert settings[name] == pytest.approx(getattr(recipe, name))


def test_the_vocabulary_grows_with_the_budget_as_far_as_the_corpus_allows():
    assert choose_tokenizer(1e10, 10**9) == choose_tokenizer(1e21, 10**5) == "bytes"
    sizes = [int(choose_tokenizer(flops, 10**11).removeprefix("bpe-")) for flops in (1e12, 1e16, 1e21)]
    assert sizes[0] < sizes[1] < sizes[2] <= 65536
