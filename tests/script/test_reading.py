"""Commands, options and output, as people write them."""

import math

import pytest

from autotune.core.errors import InputError
from autotune.script.command import check, fill, with_own_port
from autotune.script.goal import Length, Requirement
from autotune.script.output import OutputReader, name_of


def values(metric, text):
    reader = OutputReader([metric])
    return [value for line in text.splitlines() for _, value in reader.read(line)]


@pytest.mark.parametrize(
    ("metric", "text", "expected"),
    [
        ("accuracy", "accuracy=0.93\naccuracy: .94, loss: 3\n  accuracy = 9.5e-1", [0.93, 0.94, 0.95]),
        ("accuracy", '{"epoch": 1, "accuracy": 0.93, "top5_accuracy": 1}', [0.93]),
        ("eval_loss", "{'eval_loss': '0.412', 'eval_runtime': '1.2'}\n{'eval_loss': 0.3}", [0.412, 0.3]),
        ("accuracy", "Test set: Average loss: 0.0264, Accuracy: 9912/10000 (99%)", [0.9912]),
        ("Average loss", "Train Epoch: 1 Loss: 2.3\nTest set: Average loss: 0.0264", [0.0264]),
        ("accuracy", "train_accuracy=1 train/accuracy=1 train.accuracy=1 Train accuracy: 1 best accuracy: 1", []),
        ("acc", "[train] acc=1\nTrain:  acc: 1\nBest val acc: 1\n[val] acc=0.8", [0.8]),
        ("loss", '{"val": {"loss": 0.4}, "train": {"loss": 0.1}}', [0.4]),
        ("val acc", "[val] acc=0.8\n[test] acc=0.7", [0.8]),
        ("ppl", "ppl: 1,234.5, lr: 1\nppl: 12, 345", [1234.5, 12]),
        ("val/acc", "\x1b[32mval/acc\x1b[0m: 93.5% val/acc_top5: 99", [93.5]),
        ("loss", "loss: tensor(0.5, grad_fn=<Mean>)\nloss=np.float32(-0.25)\nloss=-inf", [0.5, -0.25, -math.inf]),
        ("acc(top1)", "acc(top1): 0.7", [0.7]),
        ("val_acc", "1/9 [9it/s, val_acc=0.5]\n2/9 [8it/s, val_acc=0.5]\n1/9 [9it/s, val_acc=0.6]", [0.5, 0.6]),
        ("acc", "acc=0.5\nacc=0.5", [0.5, 0.5]),
        ("loss", "loss: information is missing", []),
        (r"Acc@1 ([\d.]+)", " * Acc@1 76.13 Acc@5 92.86\nAcc@1 ...", [76.13]),
    ],
)
def test_readings_are_found_in_the_usual_forms(metric, text, expected):
    assert values(metric, text) == expected


def test_a_name_that_could_be_the_test_score_is_called_ambiguous():
    reader = OutputReader(["accuracy"])
    assert len([*reader.read("val accuracy: 0.8")]) == 1
    assert reader.ambiguity is None
    assert len([*reader.read("Test set: Average loss: 0.2, Accuracy: 7/10")]) == 1
    assert "both validation and test" in reader.ambiguity


def test_the_nearest_lines_hold_one_of_each_kind():
    reader = OutputReader(["accuracy"])
    for line in ["Loading", "val_acc 0.5", "val_acc 0.6", *(f"step {each} loss 1.{each}" for each in range(50))]:
        assert not [*reader.read(line)]
    assert reader.nearest_lines("accuracy") == ["val_acc 0.6", "step 49 loss 1.49", "Loading"]


def test_a_pattern_is_named_by_its_words_and_needs_one_group():
    assert [name_of(each) for each in (r"Top acc\s+(\S+)", r"x(?P<f1>[\d.]+)", r"(\d+)")] == ["top_acc", "f1", "score"]
    with pytest.raises(InputError, match="2 groups"):
        OutputReader([r"(\d+)/(\d+)"])


def test_values_stay_inside_their_arguments():
    command = [
        "run",
        "--name={name}",
        "{model.lr}",
        '{"a": {n}}',
        "${HOME}",
        "{{name}}",
        "{flag}",
        "--to",
        "{out}/m.pt",
    ]
    given = {"name": "a b; $(rm x) {n}", "model.lr": 1e-5, "n": 3, "flag": "", "out": "/o"}
    expected = ["run", "--name=a b; $(rm x) {n}", "1e-05", '{"a": 3}', "${HOME}", "{name}", "--to", "/o/m.pt"]
    assert fill(command, given) == expected


def test_a_parameter_that_is_not_in_use_takes_its_option_with_it():
    assert fill(["run", "--amp", "--beta={beta}", "--momentum", "{momentum}", "x"], {}) == ["run", "--amp", "x"]


@pytest.mark.parametrize(("command", "message"), [("{lr} {epoch}", "Did you mean 'epochs'"), ("{lr}", "never uses")])
def test_a_command_and_a_space_that_disagree_are_refused(command, message):
    with pytest.raises(InputError, match=message):
        check(command.split(), ["lr", "epochs"])


def test_launchers_get_a_port_unless_they_were_given_one():
    assert with_own_port(["/bin/deepspeed", "a.py"]) == ["/bin/deepspeed", "--master_port={port}", "a.py"]
    assert with_own_port(["accelerate", "launch", "a.py"])[2] == "--main_process_port={port}"
    assert with_own_port(given := ["deepspeed", "--master_port=1", "a.py"]) == given


def test_a_length_is_whole_unless_it_is_written_as_a_fraction():
    assert Length.parse(" epochs = 14") == Length.parse({"epochs": 14}) == Length("epochs", 14, 1)
    assert Length.parse("steps=500..10k") == Length("steps", 10_000, 500)
    assert (Length.parse("epochs=3.0").at_most(1.234), Length.parse("epochs=3").at_most(1.9)) == (1.23, 1)


@pytest.mark.parametrize("text", ["14", "epochs", "epochs=0", "epochs=many", "=3", "epochs=9..3", "a=1,b=2"])
def test_a_bad_length_is_refused(text):
    with pytest.raises(InputError, match="epochs=14"):
        Length.parse(text)


def test_a_requirement_fails_without_its_reading():
    limit = Requirement.parse("latency_ms<=2e1")
    assert [limit.holds(each) for each in ({"latency_ms": 20}, {"latency_ms": 21}, {})] == [True, False, False]
    with pytest.raises(InputError, match="latency_ms < 20"):
        Requirement.parse("latency_ms = 20")
