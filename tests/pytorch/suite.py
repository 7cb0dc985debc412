"""PyTorch's own distributed tests, from its installed wheel. `make test-torch` runs this file.

BACKEND=gloo runs the same tests on gloo. Those that need a GPU or name a back end skip themselves.
"""

import multiprocessing
import os
import tempfile

import pinwire.torch  # noqa: F401

_folder = tempfile.TemporaryDirectory(prefix="pinwire-torch-")
os.environ["TEMP_DIR"] = _folder.name
os.environ.setdefault("BACKEND", "pinwire")
_SIZE = os.environ.setdefault("WORLD_SIZE", "4")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def _load():
    """The tests read the environment and this table when they are imported."""
    from torch.testing._internal.common_distributed import DistTestCases

    for feature in "plugin", "ddp", "subgroup", "gpu":  # the object collectives ask for the last
        DistTestCases.backend_feature[feature].add("pinwire")
    from torch.testing._internal.distributed import distributed_test

    return distributed_test


_theirs = _load()


def _needs_eight_ranks(test):
    """Most tests of subgroups skip themselves in a smaller world."""
    while test is not None and "skip_if_small_worldsize" not in test.__code__.co_qualname:
        test = getattr(test, "__wrapped__", None)
    return test is not None


class TestBackend(_theirs.TestDistBackend, _theirs.DistributedTest._DistTestBase):
    def setUp(self):
        test = getattr(type(self), self._testMethodName)
        os.environ["WORLD_SIZE"] = "8" if _needs_eight_ranks(test) else _SIZE
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)  # spares the imports
