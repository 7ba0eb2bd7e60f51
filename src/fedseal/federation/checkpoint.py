"""The files in a server's folder, and its checkpoint."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedseal.migrations.checkpoints import upgrade_checkpoint
from fedseal.migrations.heads import stored_head
from fedseal.models.heads import last_weight
from fedseal.models.layout import Layout
from fedseal.registry.keys import key_name, load_key
from fedseal.registry.registry import load_registry
from fedseal.storage import pack, read_bytes, unpack, write_atomically

CHECKPOINT_FILE = "checkpoint.safetensors"
REGISTRY_FILE = "registry.json"
State = dict[str, Any]


def read_checkpoint(folder: Path) -> State | None:
    """The server half's state is under "server"."""
    path = folder / CHECKPOINT_FILE
    if not path.exists():
        return None
    return upgrade_checkpoint(unpack(read_bytes(path, "checkpoint"), str(path)))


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
    version = load_registry(registry).version if registry.exists() else None
    original = stored_head(state, version, last_weight(layout.trained))
    if original is None and _has_slices_in_head(folder, layout):
        original = list(layout.task_head)  # it began before heads grew, and has closed no round
    if original is None or original == list(layout.head_modules):
        return layout
    return layout_with(original)


def _has_slices_in_head(folder: Path, layout: Layout) -> bool:
    file = folder / "keys" / key_name(None)
    common = load_key(file).common if file.exists() else None
    return common is not None and not common.slice(0).fits(layout.trained_in("body"))
