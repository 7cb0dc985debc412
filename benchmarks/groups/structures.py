"""Dicts of arrays, from one observation to a whole model."""

import numpy as np

from benchmarks.harness.checks import Peak, check, expect, fill
from benchmarks.harness.peers import GLOO, MPIS, PINWIRE, PINWIRE_TORCH, PIPE, TORCH_MP
from benchmarks.harness.rows import KIB, MIB, Entry, Group, Row, Target, at_most, each, under

TENSORS, TENSOR_BYTES = 18_432, 64 * KIB


def observation():
    return {"step": 1, "obs": np.arange(64, dtype=np.float32), "r": 1.0}


def batch():
    return {"images": fill(np.empty((64, 3, 224, 224), np.uint8), 1), "labels": np.arange(64)}


def echo_structure(link, count, make, **idiom):
    sent, received = make(), []
    start = sent if link.first else None
    link.barrier()
    link.echo_object(start, 2 + count // 10, link.first, **idiom)
    figures = link.timed(
        lambda: received.append(link.echo_object(start, count, link.first, **idiom)), 2 * count
    )
    expect(received[0].keys() == sent.keys())
    expect(all(np.array_equal(received[0][key], value) for key, value in sent.items()))
    return figures


def copy_model(link, count, whole=False, persistent=False):
    """One way, into tensors that exist. `whole` puts the same bytes in one NumPy array."""
    import torch

    if whole:
        model = np.empty(TENSORS * TENSOR_BYTES, np.uint8)
        arrays = [model]
    else:
        model = {
            f"layers.{number}.weight": torch.empty(TENSOR_BYTES // 2, dtype=torch.bfloat16)
            for number in range(TENSORS)
        }
        arrays = [tensor.view(torch.uint8).numpy() for tensor in model.values()]
    for seed, array in enumerate(arrays, 1):
        if link.first:
            fill(array, seed)
        else:
            array.fill(0)
    peak = Peak()
    copy = link.prepare_model(model) if persistent else lambda: link.copy_model(model)
    link.barrier()
    copy()
    if not link.first:
        for array in arrays:
            array.fill(0)
    figures = link.timed(lambda: [copy() for _ in range(count)], count)
    if not link.first:
        for seed, array in enumerate(arrays, 1):
            check(array, seed)
    return figures | {"bytes": peak.extra()}


GROUPS = [
    Group(
        "structures",
        "An echoed dict, by send and recv: one-way time",
        [
            Row(
                "small-dict",
                "A step, 64 float32 and a reward (mpi4py: send)",
                Entry(PINWIRE, echo_structure, make=observation),
                Target("ratio ≤ 1/3", lambda seconds, ratio: ratio <= 1 / 3),
                each(MPIS, echo_structure, make=observation),
                each([PIPE], echo_structure, make=observation),
            ),
            Row(
                "batch",
                "A 9.6 MB batch with labels (mpi4py: pkl5)",
                Entry(PINWIRE, echo_structure, make=batch),
                at_most(0.8),
                each(MPIS, echo_structure, make=batch, out_of_band=True),
                each([PIPE], echo_structure, make=batch),
            ),
        ],
    ),
    Group(
        "model",
        "18,432 bfloat16 tensors of 64 KiB, into existing ones",
        [
            Row(
                "model-time",
                "Time by send",
                Entry(PINWIRE_TORCH, copy_model),
                at_most(1.4),
                {"as one array": Entry(PINWIRE_TORCH, copy_model, whole=True)},
                each((TORCH_MP, GLOO), copy_model),
                count=1,
                rounds=5,
            ),
            Row(
                "model-transfer",
                "Time by a Transfer",
                Entry(PINWIRE_TORCH, copy_model, persistent=True),
                at_most(1.1),
                {"as one array": Entry(PINWIRE_TORCH, copy_model, whole=True)},
                count=1,
                rounds=5,
            ),
            Row(
                "model-peak",
                "Extra memory, at its peak",
                Entry(PINWIRE_TORCH, copy_model),
                under(64 * MIB, "64 MiB"),
                figure="bytes",
                count=1,
                rounds=1,
                new_processes=True,
            ),
        ],
    ),
]
