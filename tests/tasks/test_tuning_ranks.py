"""Frozen, quantised and wrapped weights under real DeepSpeed, on two CPU ranks."""

import pickle
from dataclasses import replace

import pytest
from torch import multiprocessing

from autotune.core.layout import Layout
from autotune.recipe.job import final_job
from autotune.tasks import classify, finetune
from autotune.tasks.base import Request
from tests.support import make_planner, run_here
from tests.tasks.tuning import CPU, instructions, labelled, tiny_model, write

STAGES = {
    "gpt2": {"full": 3, "lora": 3, "qlora": 2, "bitfit": 1, "adapters": 3, "prompt_tuning": 3},
    "bert": {"lora": 3},
}


def run_rank(rank, jobs, folder):
    from autotune.trainer.group import process_group
    from autotune.trainer.run import run_job

    for number, (job, subject) in enumerate(jobs):
        with process_group("cpu", rank, 2, folder / f"meeting-{number}"):
            outcome = run_job(job, subject)
        if rank == 0:
            (folder / f"outcome-{number}").write_bytes(pickle.dumps(outcome))


def test_two_sharded_ranks_match_one_and_save_the_same(tmp_path):
    jobs, expected = [], []
    for task, kind, records in ((finetune, "gpt2", instructions), (classify, "bert", labelled)):
        data = write(tmp_path / f"{kind}.jsonl", records(30))
        request = Request((data,), model=tiny_model(tmp_path / kind, kind, encoder=task is classify))
        subject = task.open_subject(request)
        for method, zero in STAGES[kind].items():
            # A large eps keeps Adam from hiding a wrong gradient scale.
            planner = make_planner(subject, [f"tuning={method}", "precision=fp32", "adamw.eps=1e-3", "lr=0.01"])
            one = planner.recipe(planner.sizes[0], 1000, {}, planner.on_ranks(1))
            one = one.replace(steps=2, batch_tokens=4 * subject.seq_len, layout=Layout(micro_batch=4))
            two = one.replace(layout=Layout(dp=2, zero=zero, micro_batch=1, grad_accum=2))
            jobs.append((replace(final_job(two, subject), save_to=tmp_path / f"{kind}-{method}"), subject))
            expected.append((task, request, run_here(final_job(one, subject), subject)))
    multiprocessing.spawn(run_rank, (jobs, tmp_path), nprocs=2)
    for number, ((job, subject), (task, request, alone)) in enumerate(zip(jobs, expected, strict=True)):
        shared = pickle.loads((tmp_path / f"outcome-{number}").read_bytes())
        assert shared.scores == pytest.approx(alone.scores, rel=1e-4), job.save_to.name
        assert task is finetune or shared.first_losses == pytest.approx(alone.first_losses, rel=1e-4), job.save_to.name
        saved = task.evaluate(job.save_to, request, subject.fingerprint, CPU)
        assert saved.value == pytest.approx(alone.scores["test"], rel=1e-4), job.save_to.name
