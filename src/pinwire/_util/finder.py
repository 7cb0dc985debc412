"""Lets `import` find pinwire's compiled modules, which are all linked into one library.

A library for each would add a hundred `dlopen` calls to `import pinwire`, and five hundred mappings
to every later fork of the process.
"""

import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType

from pinwire._util import compiled

_INDICES = {name: index for index, name in enumerate(compiled.names())}


class _Loader(ExtensionFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return compiled.create(_INDICES[spec.name], spec)


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _INDICES:
            return None
        spec = ModuleSpec(name, _Loader(name, compiled.__file__), origin=compiled.__file__)
        spec.has_location = True
        return spec


# It goes first, because the standard finder would take the source of a compiled module.
sys.meta_path.insert(0, _Finder())
