"""The order in which everything is shut down, by `mgrt.finalize` and at exit."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from mgrt._core import session
from mgrt._core.env import env, logger
from mgrt._core.errors import DeviceError
from mgrt._core.node import close_nodes, dependents, drop_operators, open_nodes


def finalize() -> None:
    """Wait for all work, tell the dependents newest first, and close every node and session.

    What was made on those nodes can only be freed from then on. Names give new nodes. The first
    error of queued work or of a dependent is raised at the end.
    """
    _finalize(closes_host=True)


def _finalize(*, closes_host: bool) -> None:
    errors: list[Exception] = []

    def attempt(action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            errors.append(error)

    for node in open_nodes():
        attempt(node.synchronize)
    while dependents:
        if (callback := dependents.popitem()[1]()) is not None:
            attempt(callback)
    for each in (session.engine, session.device):
        attempt(partial(each.close, force=True))
    for node in open_nodes():
        attempt(node.synchronize)
        drop_operators(node)
    for leak in env.leaks():
        logger.warning("still allocated: %s", leak)
    close_nodes(closes_host)
    if errors:
        raise errors[0]


@atexit.register
def _finalize_at_exit() -> None:
    """Nothing is ever in flight on `cpu`, so it stays open for later handlers and destructors."""
    session.is_exiting = True
    with suppress(DeviceError):  # a lost device was reported when it was used
        _finalize(closes_host=False)
