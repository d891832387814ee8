"""Joining a Ray cluster. Its authentication is left as Ray's own settings have it."""

import ipaddress
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

from autotune.core.errors import InputError
from autotune.core.signals import keeping_sigterm_handler
from autotune.executors.ray.local_cluster import in_session
from autotune.executors.ray.multinode.placement import EMPTY_CLUSTER, GPU_TYPE, check_counts
from autotune.hardware.devices import Devices, Gpu

_CONNECT_SECONDS = 10.0
_USUAL_PORT = 6379


def job_address() -> str | None:
    """Under `ray job submit`, that cluster's."""
    return os.environ.get("RAY_ADDRESS", "auto") if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else None


def _reachable(address: str) -> tuple[str, int]:
    """Ray would go on trying for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port or _USUAL_PORT
    except ValueError:
        host = None
    if "://" in address or not host:
        raise InputError(
            f"--address {address} is not a head's HOST:PORT. Give that or `auto`, on one of the cluster's nodes. "
            "From elsewhere, use `ray job submit -- autotune ...`."
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise InputError(f"Nothing answers at --address {address} ({error}). Check that the head is up.") from None
    return host, port


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@contextmanager
def joined_session(address: str) -> Iterator[None]:
    """Inside a session that the caller began, use that one and leave it running."""
    if in_session():
        yield
        return
    address = os.environ.get("RAY_ADDRESS", "auto") if address == "auto" else address
    host, port = ("", 0) if address == "auto" else _reachable(address)
    import ray

    from autotune.executors.ray import ray_private

    with ExitStack() as stack:
        if _is_loopback(host):
            stack.enter_context(ray_private.loopback_only())
        stack.callback(ray.shutdown)
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}" if host else address
        try:
            with keeping_sigterm_handler():
                ray.init(target, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray has several kinds for this
            cause = " ".join(str(error).split())[:400]
            raise InputError(
                f"Cannot join the Ray cluster at {address}: {cause} Run on one of its nodes, with its version of Ray, "
                "and with its token in RAY_AUTH_TOKEN if it has one."
            ) from None
        yield


def cluster_devices(gpus: int | None, cpus: int | None) -> Devices:
    """Those that were asked for, which an autoscaler may have to add, or else all that the cluster has."""
    import ray

    check_counts(gpus, cpus)
    total = ray.cluster_resources()
    card = next((name.partition(":")[2] for name in total if name.startswith(GPU_TYPE)), "GPU")
    count = int(total.get("GPU", 0)) * (cpus is None) if gpus is None else gpus
    if not (count or cpus or total.get("CPU")):
        raise InputError(EMPTY_CLUSTER)
    cards = tuple(Gpu(str(each), card, 0.0, 0.0) for each in range(count))
    return Devices(cpus or max(1, int(total.get("CPU", 0))), cards)
