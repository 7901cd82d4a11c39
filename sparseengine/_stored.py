"""The versioned form in which objects are pickled: a dict of named values."""

from __future__ import annotations

from typing import Any


def save_state(version: int = 1, /, **values: Any) -> dict[str, Any]:
    return {"format": version, **values}


def load_state(state: object, kind: str, *names: str, newest: int = 1) -> list[Any]:
    if not isinstance(state, dict) or type(state.get("format")) is not int:
        raise ValueError(f"the stored {kind} is damaged: it has no format version")
    if not 1 <= state["format"] <= newest:
        raise ValueError(
            f"the stored {kind} has format version {state['format']}, and this release reads "
            f"up to version {newest}; upgrade sparseengine"
        )
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"the stored {kind} is damaged: it lacks {', '.join(missing)}")
    return [state[name] for name in names]
