"""Turns Dask's configuration into pinwire's addresses and options.

With a key, `pinwire://host:port` is `tcp://host:port`. Without one it must be on loopback, and
stands for a `shm://` name, where the kernel admits only the same user. Dask's messages hold
pickles, so no address is ever open to everyone.
"""

import ipaddress
import os
from collections.abc import Mapping
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed.comm.addressing import unparse_host_port

from pinwire import AuthError

KEY_SETTING = "distributed.comm.pinwire.authkey"
HOW_TO_SET_KEY = f"set PINWIRE_AUTHKEY, or {KEY_SETTING} in Dask's configuration"


def authkey() -> str | bytes | None:
    key = dask.config.get(KEY_SETTING, None)
    if not isinstance(key, str | bytes | None):
        # The text that was typed cannot be recovered: 1e3 and 1000.0 are the same by now.
        raise TypeError(
            f"{KEY_SETTING} must be text, but Dask has read it as {type(key).__name__}; "
            "put it in quotes, or use PINWIRE_AUTHKEY"
        )
    return key or os.environ.get("PINWIRE_AUTHKEY") or None


def patience() -> float:
    """The seconds after which Dask calls an unresponsive connection dead."""
    return float(parse_timedelta(dask.config.get("distributed.comm.timeouts.tcp")))


def connect_timeout() -> float:
    return float(parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))


def tcp_options(key: str | bytes, connection_args: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {"authkey": key}
    if connection_args.get("require_encryption"):
        options["encrypt"] = "yes"
    if not os.environ.get("PINWIRE_PEER_TIMEOUT", "").strip():
        options["peer_timeout"] = patience()
    return options


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def check_without_key(ip: str) -> None:
    """Raises if an address, or the forced transport, cannot do without TCP."""
    transport = os.environ.get("PINWIRE_TRANSPORT", "").strip().lower()
    if not is_loopback(ip):
        raise AuthError(f"{ip} is not a loopback address, so it needs a key: {HOW_TO_SET_KEY}")
    if transport in ("socket", "fabric"):
        raise AuthError(f"PINWIRE_TRANSPORT={transport} needs a key: {HOW_TO_SET_KEY}")


def dask_address(host: str, port: int) -> str:
    return f"pinwire://{unparse_host_port(host, port)}"


def tcp_address(host: str, port: int) -> str:
    return f"tcp://{unparse_host_port(host, port)}"


def shm_address(ip: str, port: int) -> str:
    return f"shm://dask-{unparse_host_port(ip, port)}"
