"""Replaces a function so that code which stores, pickles or inspects it sees no difference."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ClassMethodDescriptorType
from typing import Any


class Builtin:
    """Behaves as a function written in C does: it never binds as a method, and pickles by name."""

    def __reduce__(self) -> str:
        return str(self.__dict__["__qualname__"])

    def __repr__(self) -> str:
        return repr(self.__dict__["__wrapped__"])


def as_builtin(function: Callable[..., Any], original: Any, module: str, name: str) -> Any:
    # A class for each, so that a call goes straight to `function`, with no frame in between.
    replacement = type("builtin", (Builtin,), {"__call__": staticmethod(function)})()
    functools.update_wrapper(replacement, original, updated=())
    replacement.__module__, replacement.__qualname__ = module, name
    return replacement


class _Substitute(type):
    """The type of a class that builds instances of a native class, which may not be subclassed."""

    original: Any

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.original)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)


def replace(module: Any, attribute: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    """Replace `attribute` ("name" or "Class.name") with `wrap(original)`, if this version has it."""
    owner_name, _, name = attribute.rpartition(".")
    owner: Any = getattr(module, owner_name, None) if owner_name else module
    original = getattr(owner, name, None)
    if original is None or (owner_name and not isinstance(owner, type)):
        return
    function = wrap(original)
    replacement: Any
    if isinstance(original, type):
        body = {"original": original, "__new__": lambda cls, *args, **kwargs: function(*args, **kwargs)}
        replacement = _Substitute(name, (), {**body, "__module__": module.__name__})
    elif not owner_name and not hasattr(original, "__code__"):
        replacement = as_builtin(function, original, module.__name__, name)
    else:
        replacement = functools.update_wrapper(function, original)
        if not owner_name:
            replacement.__module__, replacement.__qualname__ = module.__name__, name
        elif isinstance(_definition(owner, name), (staticmethod, classmethod, ClassMethodDescriptorType)):
            replacement = staticmethod(replacement)
    try:
        setattr(owner, name, replacement)
    except TypeError:
        return  # A class that cannot be changed. Landlock still stands behind it.


def _definition(owner: type, name: str) -> object:
    return next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), None)
