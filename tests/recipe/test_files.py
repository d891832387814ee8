import pytest

import autotune
from autotune import InputError, Recipe
from autotune.recipe.model import Forecast
from tests.support import ROOT, make_recipe

SAMPLE = ROOT / "tests/samples/run-format-1"


@pytest.fixture
def edited(tmp_path):
    def load(old="", new="", encoding="utf-8"):
        make_recipe().save(tmp_path / "recipe.yaml")
        text = (tmp_path / "recipe.yaml").read_text()
        assert old in text
        (tmp_path / "recipe.yaml").write_bytes(text.replace(old, new).encode(encoding))
        return Recipe.load(tmp_path)

    return load


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [
        ("\n", "\r\n", "utf-8-sig"),
        ("\n", "\r\n", "utf-16"),
        (" ", "\xa0", "utf-8"),
        ("lr: 0.02", "lr: 2e-2", "utf-8"),
        ("clipping: false", "clipping: off", "utf-8"),
        ("optimizer: muon", "optimizer: Muon", "utf-8"),
        ("batch_tokens: 128", "batch_tokens: 0.128k", "utf-8"),
        ("muon.eps: 1.0e-08", "muon.eps: 1e-8", "utf-8"),
    ],
)
def test_a_recipe_as_people_type_it_is_the_same_recipe(edited, old, new, encoding):
    assert edited(old, new, encoding) == make_recipe()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("weight_decay:", "weight_decy:", "Did you mean 'weight_decay'"),
        ("  zero:", "  zerro:", "Did you mean 'layout.zero'"),
        ("optimizer: muon", "optimizer: moun", "Did you mean 'muon'"),
        ("lr: 0.02", "lr: fast", "lr is 'fast'"),
        ("lr: 0.02", "lr: .nan", "lr is nan"),
        ("lr: 0.02", "lr: 0.02\nlr: 0.03", r"line \d+: 'lr' is given twice"),
        ("batch_tokens: 128", "batch_tokens: 256", "is 128. Change one"),
        ("budget: 1e12flops", "budget: 24", "has no unit"),
        ("format: 1", "format: 2", "Upgrade autotune"),
        ("  zero:", "\tzero:", r"line \d+"),
        ("heads: 2", "heads: 3", "multiple of twice"),
    ],
)
def test_a_bad_recipe_gets_its_cause_and_mend(edited, old, new, message):
    with pytest.raises(InputError, match=message):
        edited(old, new)


def test_a_combination_that_would_be_silently_wrong_is_refused():
    with pytest.raises(ValueError, match="clip Muon's update"):
        make_recipe({"clipping": True}, {"zero": 1})


def test_a_changed_copy_derives_its_model_afresh():
    recipe = make_recipe()
    assert recipe.architecture.mlp == "relu2"
    assert recipe.replace(techniques=recipe.techniques | {"mlp": "gelu"}).architecture.mlp == "gelu"


def test_a_format_1_run_folder_opens_and_gives_the_same_scores():
    assert Recipe.load(SAMPLE).model.width == 16
    score = autotune.evaluate(SAMPLE, data=ROOT / "tests/samples/text.txt")
    assert score.value == pytest.approx(3.4663, abs=1e-3)


def test_a_forecast_holds_until_the_recipe_is_edited(tmp_path):
    make_recipe().with_forecast(Forecast(value=2, low=1.9, high=2.1)).save(tmp_path / "recipe.yaml")
    recipe = Recipe.load(tmp_path)
    assert recipe.replace(seed=3).forecast_holds
    assert not recipe.replace(lr=0.5).forecast_holds
