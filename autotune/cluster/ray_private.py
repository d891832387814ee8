"""Every use of a Ray name that is not part of its public interface, each with its reason."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from ray._private import node, ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray reads its environment switch once, at import, which the caller may have done already.

    With clusters allowed it finds its own address by opening a socket towards a public DNS server.
    """
    with mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def own_token() -> Iterator[None]:
    """Ray keeps the first token it reads, so a later session in this process would present the wrong one."""
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def no_side_services() -> Iterator[None]:
    """Start a head without three helpers that `ray.init` has no switch for.

    The API server asks cloud metadata addresses where it runs, even with usage statistics and the
    dashboard off. The autoscaler and the log monitor have no work here, and each costs a second to load.
    """

    def skip(*_: object, **__: object) -> None:
        pass

    with mock.patch.multiple(node.Node, start_api_server=skip, start_monitor=skip, start_log_monitor=skip):
        yield
