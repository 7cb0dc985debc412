"""Frameworks are imported only when met, and may be missing. JAX runs in a fresh interpreter."""

import sys

import numpy as np
import pytest
import torch
from support.values import exactly, run_script

import pinwire


def test_no_framework_is_imported_until_one_of_its_arrays_has_to_be_made(wire):
    listener = wire.listen()
    script = """
        import array, sys, numpy as np, pinwire

        def imported():
            return {"torch", "jax", "cupy"} & set(sys.modules)

        with pinwire.connect(sys.argv[1]) as conn:
            conn.send({"a": [np.ones(2), np.int8(1), array.array("i")]})
            try:
                conn.send(object())
            except TypeError:
                pass
            assert conn.recv_into({"w": np.zeros(2, "f4")}).value["w"].tolist() == [1, 1]
            assert imported() == set()
            assert type(conn.recv()["w"]).__name__ == "Tensor"
            assert imported() == {"torch"}
    """
    child = wire.fork(run_script, script, listener.address)
    conn = wire.own(listener.accept(60))
    conn.send({"w": torch.ones(2)})
    conn.send({"w": torch.ones(2)})
    child.finish()


def test_a_receiver_without_the_framework_is_told_and_loses_nothing(wire):
    def receiver(conn):
        sys.modules["torch"] = None
        with pytest.raises(pinwire.UnavailableError, match="PyTorch") as caught:
            conn.recv()
        assert exactly(caught.value.value) == exactly({"w": np.ones(99_999, "f4"), "step": 1})
        with pytest.raises(pinwire.UnavailableError, match="PyTorch"):
            conn.irecv().wait()
        with pytest.raises(pinwire.MismatchError) as caught:
            conn.recv_into(np.zeros(3))
        assert exactly(caught.value.value) == exactly(np.ones(2, "f4"))
        conn.on("echo", lambda value: value)
        assert conn.recv() == "bye"

    conn, child = wire.spawn(receiver)
    conn.send({"w": torch.ones(99_999), "step": 1})
    conn.send(torch.ones(2))
    conn.send(torch.ones(2))
    with pytest.raises(pinwire.RemoteError, match="PyTorch"):
        conn.call("echo", torch.ones(2))
    assert conn.call("echo", 1) == 1
    conn.send("bye")
    child.finish()


def test_jax():
    run_script("""
        import sys, types, jax, jax.numpy as jnp, numpy as np, pinwire

        a, b = pinwire.pair()

        def carry(value, a=a, b=b):
            sending = a.isend(value)
            arrived = b.recv(timeout=30)
            sending.wait()
            return arrived

        def refusal(function, *arguments):
            try:
                function(*arguments)
            except Exception as error:
                return error

        def same(one, other):
            forms = [(type(x), x.dtype, x.shape, np.asarray(x).tobytes()) for x in (one, other)]
            return forms[0] == forms[1]

        names = "bool int8 uint32 float32 complex64 bfloat16 float8_e4m3fn int4".split()
        values = [jax.device_put(np.arange(6).astype(name).reshape(2, 3)) for name in names]
        large = jnp.arange(300_000)
        values += [jnp.float32(2), jnp.zeros((0, 2)), large]
        with jax.enable_x64(True):
            values.append(jax.device_put(np.array([2**40 + 1])))
        for value, arrived in zip(values, carry(values)):
            assert same(arrived, value) and same(carry(value), value), value

        first, second = carry([large, large])
        assert first is second

        a.send({"x": values[3]})
        assert "read-only" in str(refusal(b.recv_into, {"x": values[3]}))
        assert b.recv_into({"x": np.zeros((2, 3), "f4")}).value["x"].sum() == 15

        deleted = jnp.ones(3)
        deleted.delete()
        for value in jax.random.key(0), deleted:
            error = refusal(a.send, [value])
            assert type(error) is TypeError and "obj[0]" in str(error), repr(error)
        error = refusal(jax.jit(lambda traced: a.send([traced])), large)
        assert type(error) is TypeError and "obj[0]" in str(error), repr(error)

        # Donation must not reuse memory that is still being sent.
        donated = large + 0
        sending = a.isend(donated)
        jax.jit(lambda x: x * 0, donate_argnums=0)(donated).block_until_ready()
        assert same(b.recv(), large)

        wrapped = types.SimpleNamespace(x=large, key=jax.random.key(1))
        arrived = carry(wrapped, *pinwire.pair(allow_pickle=True))
        assert same(arrived.x, large) and arrived.key == wrapped.key

        a.send(values[3])
        sys.modules["jax"] = None
        error = refusal(b.recv)
        assert type(error) is pinwire.UnavailableError and "JAX" in str(error), repr(error)
        assert error.value.sum() == 15
    """)
