"""Real Ray, real DeepSpeed, two CPU ranks."""

import ipaddress
import signal
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from autotune.core.messages import Messages
from autotune.executors.base import DeviceRequest
from autotune.executors.ray.executor import RayExecutor
from autotune.executors.timeouts import Timeouts
from autotune.recipe.job import FINAL_SCORINGS, Job, Start
from tests.executors.contract import ExecutorContract, OnePhaseLimited, Recorder, search
from tests.harness.hanging_worker import HANG_FILE, HangingWorker
from tests.support import ROOT, as_task, make_recipe

pytestmark = pytest.mark.slow

OPTIMIZERS = {
    # A large eps keeps Adam from hiding a wrong gradient scale.
    "adamw": {"optimizer": "adamw", "adamw.eps": 1e-3},
    "adamw, clipped and tied": {
        "optimizer": "adamw", "adamw.eps": 1e-3, "clipping": True, "clipping.norm": 0.1, "tied_embeddings": True,
    },
    "muon": {"muon.eps": 1e-3},
}  # fmt: skip


def connections():
    processes = (psutil.Process(), *psutil.Process().children(recursive=True))
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found |= {(each.laddr, each.raddr) for each in process.net_connections("inet")}
    return found


@pytest.fixture(scope="module")
def earlier_connections():
    """An earlier test may have left one open to a model hub."""
    return connections()


@pytest.fixture(scope="module")
def hang_file(tmp_path_factory):
    return tmp_path_factory.mktemp("hangs") / "case"


@pytest.fixture(scope="module")
def executor(tmp_path_factory, store, hang_file, earlier_connections):
    """Starting Ray and its workers takes most of this file's time, so every test shares them."""
    with pytest.MonkeyPatch.context() as patch, closing(RayExecutor()) as executor:
        patch.setenv(HANG_FILE, str(hang_file))
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setattr("autotune.executors.ray.pool.Worker", HangingWorker)
        devices = executor.acquire(DeviceRequest(gpus=0, cpus=2), Messages())
        executor.start(devices, tmp_path_factory.mktemp("logs"), Timeouts(), as_task(store))
        yield executor


@pytest.fixture
def hang(executor, hang_file):
    def inject(case, phase):
        executor.wait_until_ready()
        executor.pool.timeouts = OnePhaseLimited(expired=(phase,))
        hang_file.write_text(case)

    yield inject
    executor.pool.timeouts = Timeouts()
    assert not hang_file.exists()


def only_in_full(values, but):
    return [each if each in but else pytest.param(each, marks=pytest.mark.full) for each in values]


def processes_named(title):
    return [each for each in psutil.Process().children(recursive=True) if title in " ".join(each.cmdline())]


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("name", only_in_full(OPTIMIZERS, but=["muon"]))
def test_two_ranks_match_one_at_every_zero_stage(executor, store, tmp_path, name, zero):
    one, two = (
        executor.submit(Job(make_recipe(OPTIMIZERS[name], layout), None, FINAL_SCORINGS, tmp_path / folder))
        for folder, layout in {"one": {}, "two": {"dp": 2, "zero": zero, "micro_batch": 2, "grad_accum": 2}}.items()
    )
    assert (one.status, two.status) == ("finished", "finished"), two.error
    assert two.first_losses == pytest.approx(one.first_losses, abs=5e-5)
    assert two.scores == pytest.approx(one.scores, abs=5e-5)
    weights = [load_file(tmp_path / folder / "model.safetensors") for folder in ("one", "two")]
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


@pytest.mark.parametrize("zero", only_in_full(range(4), but=[2]))
def test_two_ranks_match_one_in_bf16(executor, store, zero):
    one, two = (
        executor.submit(Job(make_recipe({"precision": "bf16"}, layout)))
        for layout in ({}, {"dp": 2, "zero": zero, "micro_batch": 4})
    )
    assert two.first_losses == pytest.approx(one.first_losses, rel=0.01), two.error


@pytest.mark.parametrize("zero", only_in_full(range(4), but=[3]))
def test_a_job_goes_on_from_the_weights_that_another_kept(executor, tmp_path, zero):
    layout = {"dp": 2, "zero": zero, "micro_batch": 4}
    first = executor.submit(Job(make_recipe(layout=layout), scorings=FINAL_SCORINGS, save_to=tmp_path / "kept"))
    still = make_recipe(layout=layout, lr=1e-9, steps=2)
    second = executor.submit(
        Job(still, scorings=FINAL_SCORINGS, start=Start(tmp_path / "kept/model.safetensors", 1280))
    )
    assert second.scores == pytest.approx(first.scores, abs=1e-4), second.error


def test_zero_3_scores_when_the_ranks_have_unequal_shares(executor, store):
    text = store.held_out["test"]
    seq_len = next(length for length in range(100, 400) if text.padded_tokens(length) // length % 2)
    one, two = (
        executor.submit(Job(make_recipe(layout=layout, seq_len=seq_len, steps=2), scorings=FINAL_SCORINGS))
        for layout in ({"micro_batch": 2}, {"dp": 2, "zero": 3, "micro_batch": 1})
    )
    assert two.scores == pytest.approx(one.scores, abs=1e-3), two.error


def test_everything_listens_and_talks_on_loopback_only(executor, earlier_connections):
    job = Job(make_recipe(layout={"dp": 2}, steps=100))
    running = threading.Thread(target=executor.submit, args=(job,))
    running.start()
    addresses = set()
    while running.is_alive():
        addresses |= {end.ip for ends in connections() - earlier_connections for end in ends if end}
        time.sleep(0.2)
    assert addresses
    assert [ip for ip in addresses if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback] == []
    commands = [" ".join(process.cmdline()) for process in psutil.Process().children(recursive=True)]
    assert not [command for command in commands if "dashboard/dashboard.py" in command]


@pytest.mark.full
def test_a_trial_may_have_several_ranks(executor, store, tmp_path):
    controller, seen = search(executor, store, tmp_path, {"layout.dp": 2, "layout.zero": 1})
    assert controller.finished == len(seen) > 1
    assert {(trial.job.recipe.layout.dp, trial.job.recipe.layout.zero) for trial, _ in seen} == {(2, 1)}


def test_tunes_callbacks_see_every_trial_though_one_of_them_fails(executor, store, tmp_path, monkeypatch):
    import mlflow
    from ray.air.integrations.mlflow import MLflowLoggerCallback
    from ray.tune import Callback

    class Broken(Callback):
        def on_trial_start(self, **info):
            raise ConnectionError("down")

    class Watching(Callback):
        def on_trial_result(self, result, **info):
            actors.add(result["pid"])

        def on_experiment_end(self, trials, **_):
            self.kept = len(trials)

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := (tmp_path / "mlflow").as_uri())
    monkeypatch.setattr("autotune.executors.ray.tune.settings._TRIALS_REMEMBERED", 1)
    actors, callbacks = set(), [Broken(), watching := Watching(), MLflowLoggerCallback(uri, experiment_name="mine")]
    controller, seen = search(executor, store, tmp_path, callbacks=callbacks)

    client = mlflow.MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    logged = {run.data.params["trial"]: run.data.metrics["score"] for run in runs}
    assert logged == pytest.approx({trial.name: outcome.scores["subset"] for trial, outcome in seen})
    assert sum("Broken failed in on_trial_start" in note for note in executor.messages.notes) == 1
    assert 1 <= len(actors) <= 2 < controller.finished, "Tune's actors last the whole search"
    assert watching.kept == 1, "Tune does not keep every trial"


class TestRayExecutor(ExecutorContract):
    pass


def test_a_job_outlives_the_mailbox(executor, tmp_path):
    class Killer(Recorder):
        def on_events(self, events):
            if events and not self.events:
                processes_named("ray::Mailbox")[0].kill()
            return super().on_events(events)

    outcome = executor.submit(Job(make_recipe(steps=200), save_to=tmp_path / "model"), None, listener := Killer())
    assert (outcome.status, listener.events[-1]["step"]) == ("finished", 200)


@pytest.mark.parametrize(
    ("blow", "cause"), [(signal.SIGKILL, "died"), pytest.param(signal.SIGSTOP, "no heartbeat", marks=pytest.mark.full)]
)
def test_a_dead_or_frozen_rank_loses_its_job_and_is_replaced(executor, monkeypatch, blow, cause):
    short = Job(make_recipe(layout={"dp": 2}))
    expected = executor.submit(short)
    threading.Timer(1.0, processes_named("ray::HangingWorker")[0].send_signal, (blow,)).start()
    with monkeypatch.context() as patch:
        patch.setattr(executor.pool, "timeouts", Timeouts(heartbeat=10))
        outcome = executor.submit(replace(short, recipe=short.recipe.replace(steps=10**9)))
    assert (outcome.status, cause in outcome.error) == ("lost", True), outcome.error
    assert executor.submit(short).first_losses == expected.first_losses
