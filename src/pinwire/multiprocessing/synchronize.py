"""Another name for `multiprocessing.synchronize`."""

import multiprocessing.synchronize
import sys
from multiprocessing.synchronize import *  # noqa: F403

sys.modules[__name__] = multiprocessing.synchronize
