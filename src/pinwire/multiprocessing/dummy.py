"""Another name for `multiprocessing.dummy`."""

import multiprocessing.dummy
import sys
from multiprocessing.dummy import *  # noqa: F403

sys.modules[__name__] = multiprocessing.dummy
