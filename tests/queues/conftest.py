import multiprocessing
from multiprocessing import forkserver, resource_sharer, resource_tracker

import pytest
from support.queue_users import METHODS

import pinwire.multiprocessing as mp


@pytest.fixture(autouse=True)
def standard_helpers_ended(no_leaks):
    """The standard module starts these on first need, and they would count as leaks."""
    tracker = resource_tracker._resource_tracker
    had_tracker = tracker._fd is not None
    yield
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    resource_sharer.stop()
    forkserver._forkserver._stop()
    if not had_tracker:
        tracker._stop()


@pytest.fixture(params=METHODS)
def context(request):
    if request.param == "forkserver":
        mp.set_forkserver_preload(["support.queue_users"])
    return mp.get_context(request.param)
