"""Options as keywords and as variables."""

import os
import warnings

import numpy as np
import pytest
from support.peers import unique_address

import pinwire
from pinwire._faults import SITES, Fault
from pinwire._options import FIELDS, resolve


def test_the_defaults():
    assert vars(resolve({})) == {
        "transport": "auto",
        "provider": None,
        "cma": "auto",
        "eager_limit": 64 << 10,
        "cache": "try",
        "gdrcopy": False,
        "strict": False,
        "spin": None,
        "peer_timeout": 30,
        "authkey": None,
        "encrypt": False,
        "allow_pickle": False,
        "max_message_bytes": 64 << 30,
        "max_queued_bytes": 256 << 20,
        "max_mapped_bytes": 1 << 40,
        "faults": {},
        "name": None,
    }
    assert all(field.metadata["help"] for field in FIELDS.values())


@pytest.mark.parametrize(
    ("name", "spellings", "value"),
    [
        (
            "eager_limit",
            [65536, "64k", "64K", "64KiB", " 64 kib ", "64Ki", "65_536", "65536 B"],
            65536,
        ),
        ("eager_limit", ["1.5 MB", "1500kB", 1.5e6, "1.5e6", np.int64(1_500_000)], 1_500_000),
        ("eager_limit", [0, "0", "0k", 0.0], 0),
        ("max_queued_bytes", ["1g", "1 GiB", "1024M", "0.0009765625 TiB"], 1 << 30),
        ("strict", [True, np.True_, 1, "yes", "ON", " True "], True),
        ("strict", [False, np.False_, 0, "No", "off", "FALSE"], False),
        ("cma", ["get", " GET\n"], "get"),
        ("cma", ["off", "no", False, 0], "off"),
        ("cma", ["Auto", "on", True], "auto"),
        ("cache", ["yes", "on", True], "yes"),
        ("transport", ["SHM"], "shm"),
        ("provider", ["tcp", " TCP "], "tcp"),
        ("provider", ["none", " None ", ""], None),
        ("spin", [0, "0", "0.0"], 0),
        ("spin", [5e-5, " 0.00005"], 5e-5),
        ("spin", ["measured", "AUTO"], None),
        ("peer_timeout", [2.5, "2.5", np.float32(2.5)], 2.5),
        ("authkey", [" Key "], b" Key "),
        ("faults", ["none", " NONE "], {}),
        (
            "faults",
            ["cma_err=1:100:7,ring_full=2:3", " CMA_ERR = 1:100:7 , ring_full=2:3:0, "],
            {"cma_err": Fault(1, 100, 7), "ring_full": Fault(2, 3, 0)},
        ),
    ],
)
def test_ordinary_spellings(monkeypatch, name, spellings, value):
    for spelling in spellings:
        assert getattr(resolve({name: spelling}), name) == value, spelling
    for spelling in spellings:
        monkeypatch.setenv(f"PINWIRE_{name.upper()}", str(spelling))
        assert getattr(resolve({}), name) == value, spelling


@pytest.mark.parametrize(
    ("name", "values", "good"),
    [
        ("cma", ["sometimes", 2, "get,put"], "auto, get, put, off"),
        ("transport", ["pigeon", True], "auto, shm, fabric, socket"),
        ("cache", ["maybe"], "yes, no, try"),
        ("strict", ["2", "y e s"], "yes/no, on/off, true/false or 1/0"),
        (
            "eager_limit",
            [-1, "k", "64x", "1,5k", 1.5, True, "nan", "inf", "1e99", "9" * 5000],
            "64KiB",
        ),
        ("spin", [-0.1, "nan", "inf", "fast"], "seconds"),
        ("peer_timeout", [-1, "soon"], "seconds"),
        (
            "faults",
            ["cma=1:2", "cma_err", "cma_err=1", "cma_err=1:0", "cma_err=3:2", "cma_err=-1:2"],
            ", ".join(SITES),
        ),
        ("faults", ["cma_err=1:2:3:4", "cma_err=a:b", f"cma_err=1:{2**32}"], "num:denom"),
    ],
)
def test_a_bad_value_is_named_beside_the_good_ones(monkeypatch, name, values, good):
    variable = f"PINWIRE_{name.upper()}"
    for value in values:
        with pytest.raises(ValueError, match=f"^{name} must be .*{good}.*got") as caught:
            resolve({name: value})
        assert str(value)[:10] in str(caught.value)
        assert len(str(caught.value)) < 300
    for value in values:
        monkeypatch.setenv(variable, str(value))
        with pytest.raises(ValueError, match=f"^{variable} must be .*{good}"):
            resolve({})


@pytest.mark.parametrize("name", FIELDS)
def test_a_value_of_the_wrong_type(name):
    with pytest.raises(TypeError, match=f"^{name} must be"):
        resolve({name: [1]})


def test_a_keyword_wins_over_a_variable_unless_it_is_none(monkeypatch):
    monkeypatch.setenv("PINWIRE_CMA", "put")
    monkeypatch.setenv("PINWIRE_STRICT", "nonsense that is never read")
    monkeypatch.setenv("PINWIRE_EAGER_LIMIT", " ")
    options = resolve({"cma": None, "strict": False})
    assert (options.cma, options.strict, options.eager_limit) == ("put", False, 64 << 10)


def test_a_key_is_kept_byte_for_byte_and_never_shown(monkeypatch):
    for key in (b"caf\xe9", b" "):
        monkeypatch.setitem(os.environb, b"PINWIRE_AUTHKEY", key)
        assert resolve({}).authkey == key
    assert "hunter" not in repr(resolve({"authkey": "hunter"}))
    with pytest.raises(TypeError, match="authkey") as caught:
        resolve({"authkey": ["hunter"]})
    assert "hunter" not in str(caught.value)
    with pytest.raises(ValueError, match="not empty"):
        resolve({"authkey": b""})


ENTRANCES = {
    "pair": pinwire.pair,
    "listen": lambda **options: pinwire.listen(unique_address(), **options),
    "connect": lambda **options: pinwire.connect(unique_address(), **options),
}


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_every_way_in_checks_its_options_at_once(monkeypatch, entrance):
    call = ENTRANCES[entrance]
    with pytest.raises(TypeError, match=r"eagerlimit.*eager_limit"):
        call(eagerlimit=1)
    with pytest.raises(ValueError, match="cma must be"):
        call(cma="pull")
    monkeypatch.setenv("PINWIRE_EAGERLIMIT", "1")
    with warnings.catch_warnings(action="error"):  # noqa: SIM117
        with pytest.raises(UserWarning, match=r"PINWIRE_EAGERLIMIT.*PINWIRE_EAGER_LIMIT"):
            call()


def test_an_unknown_variable_only_warns_and_points_at_the_caller(wire, monkeypatch):
    monkeypatch.setenv("PINWIRE_cma", "off")
    monkeypatch.setenv("PINWIRE_EAGER_LIMIT", "1")
    with pytest.warns(UserWarning, match="did you mean PINWIRE_CMA") as caught:
        a, _ = map(wire.own, pinwire.pair())
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(TimeoutError):
        a.send(b"above the limit", timeout=0)
