import os

import psutil

from autotune.cluster.embedded import ray_session
from autotune.core.devices import Devices, Gpu
from autotune.recipe.job import Job
from tests.support import make_recipe


def test_each_worker_gets_its_own_gpu_and_nothing_is_left_behind(tmp_path, store):
    """The cards are pretend ones: Ray hands them out without touching them."""
    devices = Devices(2, (Gpu("5", "card", 80e9, 9.0), Gpu("7", "card", 80e9, 9.0)))
    environment, earlier = dict(os.environ), set(psutil.Process().children(recursive=True))
    with ray_session(devices, tmp_path):
        import ray

        from autotune.cluster.pool import open_pool

        with open_pool(devices, tmp_path) as pool:
            told = pool.wait_until_warm()
            assert "GPU" not in ray.available_resources()
            outcome = pool.run(Job(make_recipe(layout={"device": "cuda"}), store.folder))
            started = set(psutil.Process().children(recursive=True)) - earlier
        with ray_session(devices, tmp_path):
            pass
        assert ray.is_initialized(), "a session that was already there is left running"
    assert sorted(each["LOCAL_RANK"] for each in told) == ["0", "1"]
    assert {each["CUDA_VISIBLE_DEVICES"] for each in told} == {"5,7"}
    assert outcome.status == "crashed"
    assert "cannot use this machine's GPUs" in outcome.error
    assert len(started) >= 4
    assert [each for each in started if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    assert dict(os.environ) == environment
