"""The HSA runtime's functions for compiled code."""

# ruff: noqa: F821 - `hsa` is declared in the .pxd

import cython
from cython import address, bint, cast, p_void, pointer
from cython.cimports.pinwire._devices.engine import NO_DEVICE_MEMORY, Outcome, outcome_of
from cython.cimports.pinwire._devices.functions import store_addresses
from cython.cimports.pinwire._devices.rocm.calls import STATUS_ERROR_OUT_OF_RESOURCES
from cython.cimports.pinwire._linux import fork

CALLS = (
    "hsa_amd_pointer_info",
    "hsa_memory_copy",
    "hsa_amd_memory_async_copy",
    "hsa_amd_memory_async_copy_rect",
    "hsa_amd_memory_async_batch_copy",
    "hsa_amd_signal_create",
    "hsa_signal_destroy",
    "hsa_signal_store_screlease",
    "hsa_signal_wait_scacquire",
    "hsa_amd_signal_wait_all",
    "hsa_amd_memory_lock",
    "hsa_amd_memory_unlock",
    "hsa_amd_memory_pool_free",
    "hsa_amd_ipc_memory_create",
    "hsa_amd_ipc_memory_attach",
    "hsa_amd_ipc_memory_detach",
    "hsa_amd_register_deallocation_callback",
)

generation = cython.declare(cython.uint)


def bind(addresses: dict) -> None:
    """Stores the function addresses of the runtime that this process is starting."""
    global generation
    store_addresses(cast(pointer[p_void], address(hsa)), CALLS, addresses)
    generation = fork.generation


def is_inherited() -> bint:
    """Whether this is a forked child, in which the runtime does not work."""
    return generation != fork.generation


def checked(call: cython.p_const_char, status: cython.int) -> Outcome:
    outcome = outcome_of(call, status)
    if status == STATUS_ERROR_OUT_OF_RESOURCES:
        outcome.meaning = NO_DEVICE_MEMORY
    return outcome
