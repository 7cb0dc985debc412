"""What `import pinwire` leaves for later, and that the first use of it is safe."""

import subprocess
import sys

from support.peers import PATIENCE

from pinwire._memory.array import dtypes

# Runs `pause()` in the middle of the import that `pinwire.connect` needs.
PAUSED = """
import os, sys, threading, pinwire

class Pausing:
    def find_spec(self, name, path, target=None):
        if name == "pinwire._wireup.negotiation":
            sys.meta_path.remove(self)
            pause()

def check():
    with pinwire.listen(f"shm://importing-{os.urandom(8).hex()}") as listener:
        with pinwire.connect(listener.address) as near, listener.accept() as far:
            near.send(5)
            assert far.recv() == 5

sys.meta_path.insert(0, Pausing())
"""


def run(program):
    subprocess.run([sys.executable, "-c", program], check=True, timeout=PATIENCE)


def test_the_import_and_a_pair_load_only_what_they_need():
    run("""
import sys, numpy
before = set(sys.modules)
import pinwire
imported = set(sys.modules)
parts = "aio memory _wireup _coll _queue _api.rma.windows _memory.rcache _transport.fabric"
later = {"asyncio", "hashlib", "pathlib", "ml_dtypes", "ssl", "logging", "msgspec"}
later |= {f"pinwire.{part}" for part in parts.split()}
assert not later & (imported - before), later & imported
near, far = pinwire.pair()
imported = set(sys.modules)
assert not (later - {"msgspec"}) & (imported - before)
near.send({"array": numpy.zeros(3)})
far.recv()
assert set(sys.modules) == imported

assert set(pinwire.__all__) <= set(dir(pinwire)) and not hasattr(pinwire, "nothing")
from pinwire import *
assert all(globals()[name] is getattr(pinwire, name) for name in pinwire.__all__)
""")


def test_the_texts_that_are_known_at_import_are_those_that_would_be_written():
    assert tuple(map(dtypes.to_text, dtypes.CODED)) == dtypes.CODED_TEXTS


def test_a_program_that_imports_logging_later_gets_the_records_and_no_others():
    run("""
import io, sys, pinwire
from pinwire._log import log
sys.stderr = io.StringIO()
log.warning("before the import")
import logging
log.warning("before there is a handler")
assert not sys.stderr.getvalue()
logging.basicConfig(level="DEBUG", format="%(name)s %(funcName)s %(message)s")
log.warning("now")
assert sys.stderr.getvalue() == "pinwire <module> now\\n"
""")


def test_an_interrupted_first_use_can_be_repeated():
    run(f"""{PAUSED}
def pause():
    raise KeyboardInterrupt

try:
    pinwire.connect
except KeyboardInterrupt:
    check()
else:
    sys.exit("nothing was interrupted")
""")


def test_a_fork_waits_for_the_first_use_by_another_thread():
    run(f"""{PAUSED}
import signal, time
importing, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)

def pause():
    importing.set()
    forking.wait()
    time.sleep(0.05)  # for a fork that does not wait to get ahead

threading.Thread(target=lambda: pinwire.connect).start()
importing.wait()
if not os.fork():
    signal.alarm({PATIENCE // 2})
    check()
    os._exit(0)
assert os.wait()[1] == 0
""")
