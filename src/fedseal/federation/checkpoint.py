"""A server's checkpoint, in the forms of every release."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedseal.models.layout import Layout
from fedseal.registry.registry import load_registry
from fedseal.storage import pack, read_bytes, unpack, write_atomically

CHECKPOINT_FILE = "checkpoint.safetensors"
REGISTRY_FILE = "registry.json"
State = dict[str, Any]


def read_checkpoint(folder: Path) -> State | None:
    """The half's state is under "server". The first release's loops stored nothing but that."""
    path = folder / CHECKPOINT_FILE
    if not path.exists():
        return None
    state = unpack(read_bytes(path, "checkpoint"), str(path))
    return state if "server" in state else {"server": state}


def write_checkpoint(folder: Path, state: State) -> None:
    write_atomically(folder / CHECKPOINT_FILE, pack(state), secret=True)


def layout_kept_in(
    folder: Path, head: Sequence[str] | None, layout_with: Callable[[Sequence[str] | None], Layout]
) -> Layout:
    """Unless `head` names one, a federation keeps the head with which it began."""
    state, registry = read_checkpoint(folder), folder / REGISTRY_FILE
    layout = layout_with(head)
    if head is not None or not layout.head_modules:
        return layout
    if state and "head" in state:
        kept = state["head"]
    elif state or (registry.exists() and load_registry(registry).version == 1):
        kept = layout.first_release_head
    else:
        return layout
    return layout if kept == list(layout.head_modules) else layout_with(kept)
