"""The built-in rewrites, by name: each file of `builtin` has one, as `REWRITE`."""

import importlib
import pkgutil
from collections.abc import Mapping

from flopsan.rewriters import builtin
from flopsan.rewriters.engine import LEVELS, Rewrite

_FOUND: list[Rewrite] = [
    importlib.import_module(f"{builtin.__name__}.{each.name}").REWRITE
    for each in pkgutil.iter_modules(builtin.__path__)
]
# Where a rule has several, the one that changes least comes first.
REWRITES: Mapping[str, Rewrite] = {
    each.name: each for each in sorted(_FOUND, key=lambda each: (LEVELS.index(each.level), each.name))
}
