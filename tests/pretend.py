"""One of many ranks, in a process group whose collectives send nothing."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import deepspeed
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

from autotune.trainer import deepspeed_private


@contextmanager
def pretend_group(ranks):
    with patch.dict(os.environ, RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks)):
        distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        try:
            deepspeed_private.avoid_compiler()
            deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
            yield
        finally:
            deepspeed_private.forget_process_group()
            distributed.destroy_process_group()
