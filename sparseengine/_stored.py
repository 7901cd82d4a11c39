"""The versioned form in which objects are pickled: a dict of named values."""

from __future__ import annotations

from typing import Any

FORMAT_VERSION = 1


def save_state(**values: Any) -> dict[str, Any]:
    return {"format": FORMAT_VERSION, **values}


def load_state(state: object, kind: str, *names: str) -> list[Any]:
    if not isinstance(state, dict) or type(state.get("format")) is not int:
        raise ValueError(f"the stored {kind} is damaged: it has no format version")
    if state["format"] != FORMAT_VERSION:
        raise ValueError(
            f"the stored {kind} has format version {state['format']}, and this release reads "
            f"version {FORMAT_VERSION}; upgrade sparseengine"
        )
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"the stored {kind} is damaged: it lacks {', '.join(missing)}")
    return [state[name] for name in names]
