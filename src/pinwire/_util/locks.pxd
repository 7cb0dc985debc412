# This file only has the module compiled.
