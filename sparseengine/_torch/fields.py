"""Lets DDP and FSDP find the features of a tensor class, and exchange them.

Both look inside containers and dataclasses only, and FSDP rebuilds a dataclass by passing its
fields to the constructor.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)
_REST = "_all_but_features"


class _Opaque:
    """Hides the coordinates, which mixed precision must not round."""

    def __init__(self, original: object) -> None:
        self.original = original


def features_field(name: str, *slots: str) -> Callable[[_Class], _Class]:
    """Makes a class pass for a dataclass whose one visible field is the attribute `name`.

    `slots` lists its other attributes, if it has no `__dict__`.
    """

    def take_fields(cls: Any) -> None:
        if (construct := vars(cls).get("__init__")) is None:
            return

        @functools.wraps(construct)
        def construct_or_copy(self: Any, *args: Any, **kwargs: Any) -> None:
            if _REST not in kwargs:
                return construct(self, *args, **kwargs)
            original = kwargs[_REST].original
            for attribute in (*slots, *getattr(original, "__dict__", ())):
                setattr(self, attribute, getattr(original, attribute))
            setattr(self, name, kwargs[name])

        cls.__init__ = construct_or_copy

    def decorate(cls: Any) -> Any:
        fields: Any = dataclasses.make_dataclass(cls.__name__, [name, _REST], eq=False)
        cls.__dataclass_fields__ = fields.__dataclass_fields__
        cls.__dataclass_params__ = fields.__dataclass_params__
        take_fields(cls)
        cls.__init_subclass__ = classmethod(take_fields)  # It may have a constructor of its own.
        # Some trainers copy a dataclass and then assign each of its fields.
        setattr(cls, _REST, property(_Opaque, lambda self, value: None))
        return cls

    return decorate
