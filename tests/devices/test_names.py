import pytest
import torch

from pinwire._devices.names import parse_device


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cpu", "cpu"),
        (" CPU:0 ", "cpu"),
        ("cuda", "cuda:0"),
        ("Cuda:12", "cuda:12"),
        ("ROCm:1", "rocm:1"),
        ("neuron: 3", "neuron:3"),
        (torch.device("cpu"), "cpu"),
        (torch.device("cuda"), "cuda:0"),
        (torch.device("cuda", 2), "cuda:2"),
    ],
)
def test_spellings(name, expected):
    assert str(parse_device(name)) == expected


@pytest.mark.parametrize(
    "name",
    ["", "gpu", "cuda:", "cuda:-1", "cuda:x", "cuda0", "cpu:1", "cuda:0:0", torch.device("meta")],
)
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(ValueError, match=r"unknown device .*cpu, cuda:N, rocm:N or neuron:N"):
        parse_device(name)


@pytest.mark.parametrize("name", [0, None, b"cpu"])
def test_what_is_no_name(name):
    with pytest.raises(TypeError, match="device must be"):
        parse_device(name)
