"""The gdrcopy option: small uploads through a mapping of the GPU's memory."""

import numpy as np
import pytest
from support import gear
from support.doubles import Double
from support.gear import LARGE, SMALL, counting, holds, need, on_doubles, tensor, user_of
from support.producers import Interface
from support.stage import MIB, pattern

import pinwire

GPU, PAGE, UPLOADS = "cuda:0", 1 << 16, "cuMemcpyHtoDAsync_v2"


@pytest.fixture
def fed(duet):
    """Runs `test(fill)` in a child. `fill(target)` receives new bytes there, and returns them."""

    def fed(test, gdrcopy="yes", **switches):
        def sender(conn):
            for size, seed in conn:
                conn.send(pattern(size, seed))

        def receiver(conn):
            seeds = iter(range(1000))

            def fill(target, size=SMALL):
                conn.send((size, seed := next(seeds)))
                conn.recv_into(target)
                return pattern(size, seed)

            library = None if gear.ON_HARDWARE else Double("gdrcopy", **switches)
            test(fill, library)
            conn.close()
            assert not library or library.count("pins") == library.count("sessions") == 0

        need(GPU)
        duet(sender, receiver, gdrcopy=gdrcopy)

    return fed


def test_the_bytes_arrive_wherever_the_target_lies(fed):
    @fed
    def _(fill, library):
        expected = np.zeros(8 * MIB, np.uint8)
        memory = tensor(expected, GPU)
        places = [(PAGE - 9, SMALL), (PAGE - SMALL, SMALL), (5, LARGE), (3, 1)]
        for at, size in places + [(page * PAGE + page, SMALL) for page in range(100)]:
            expected[at : at + size] = fill(memory[at : at + size], size)
        assert holds(memory, expected)
        assert not library or (library.count("gdr_copy_to_mapping"), library.count("pins")) == (
            102,
            64,
        )


@on_doubles
def test_a_page_is_mapped_once_and_anew_for_new_memory(fed):
    @fed
    def _(fill, library):
        user, addresses = user_of(GPU), set()
        for turn in (1, 2):
            addresses.add(address := user.allocate(2 * MIB))
            with counting(UPLOADS) as uploads:
                for _ in range(3):
                    data = fill(Interface(address, SMALL))
            assert user.read(address, SMALL) == data.tobytes()
            assert (uploads, library.count("gdr_map"), library.count("pins")) == ([0], turn, 1)
            user.free(address)
        assert len(addresses) == 1


@on_doubles
@pytest.mark.parametrize(
    "obstacle", ["managed", "small", "gdr_pin_buffer", "gdr_map", "gdr_copy_to_mapping", "driver"]
)
def test_the_driver_copies_what_gdrcopy_cannot(fed, obstacle):
    def test(fill, library):
        user = user_of(GPU)
        allocate = user.allocate_managed if obstacle == "managed" else user.allocate
        address = allocate(SMALL if obstacle == "small" else 2 * MIB)
        library.fail(obstacle, 22)
        for _ in range(2):
            data = fill(Interface(address, SMALL))
            assert user.read(address, SMALL) == data.tobytes()
        assert gear.double(GPU).count(UPLOADS) == 2 - (obstacle == "gdr_copy_to_mapping")
        assert library.count("gdr_pin_buffer") <= 1

    fed(test, no_gdrdrv=obstacle == "driver")


@on_doubles
def test_it_is_not_used_unless_asked_for(fed):
    def test(fill, library):
        memory = pinwire.empty(SMALL, "u1", device=GPU)
        assert holds(memory, fill(memory))
        assert not library.count("calls")

    fed(test, gdrcopy=None)
