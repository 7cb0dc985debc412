"""Long runs that try to break pinwire. They use the tests' helpers, so `tests` goes on the path."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests"))
# Its threads would count against the caps on memory, and as CPU time.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
