"""PyTorch on pinwire. Importing this registers the `"pinwire"` back end of `torch.distributed`."""

from pinwire.torch._loader import DataLoader
from pinwire.torch._process_group import register as _register

__all__ = ["DataLoader"]

_register()
