"""Which folders of a source are splits, which are clients, and which are classes."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedseal.errors import FedsealError
from fedseal.simulation.data.tree import Folder
from fedseal.wording import some_of

Listing = list[tuple[Path, str]]
"""Image files, each with the name of its class."""

_SPLITS = {
    "train": ("train", "training", "trainval", "trn"),
    "test": ("test", "testing", "tst", "holdout", "heldout", "eval", "evaluation"),
    "val": ("val", "valid", "validation", "validate", "dev"),
}
_FILLERS = "data|set|images?|imgs?|split|files|folder"
_FIRST_CHOICES = ("train", "test", "val", "valid", "validation")
_REMEDIES = (
    "If they are splits, name them train and test. If they are clients, set data.partition = "
    "'folders'. If they are classes, set data.subfolders = 'merge'."
)


def find_images(root: Folder, by_client: bool, merge: bool) -> tuple[dict[str, Listing], Listing]:
    """The training images under the path of each client, or of the source, and the test images.

    With `merge`, what a class's folder holds is not looked at for classes or splits.
    """
    if not by_client:
        while len(root.children) == 1 and root.children[0].is_nested:  # as an archive unpacks
            root = root.children[0]
        train, test = _train_and_test(root, merge)
        return {str(root.path): train}, test
    tests = [child for child in root.children if _split(child, strict=True) in ("test", "val")]
    clients = [child for child in root.children if child not in tests]
    if len(clients) == 1 and _split(clients[0]) == "train" and _repeated(clients[0].children):
        clients = clients[0].children
    elif empty := [path for path in root.empty_children if not _named_split(path.name, True)]:
        raise FedsealError(f"The client folder {empty[0]} holds no images. Fill or remove it.")
    found = {str(client.path): _train_and_test(client, merge) for client in clients}
    test = [item for _, own in found.values() for item in own]
    if chosen := _choose(tests):
        by_owner = {c.name for c in chosen.children} <= {client.name for client in clients}
        parts = chosen.children if by_owner and _all_nested(chosen.children) else [chosen]
        test = [item for part in parts for item in _by_class(_inside(part).children, merge)]
    return {name: train for name, (train, _) in found.items()}, test


def _train_and_test(folder: Folder, merge: bool) -> tuple[Listing, Listing]:
    children = folder.children
    named = [child for child in children if _split(child)]
    only_splits = len(named) == len(children)
    # A train is also a vehicle, so the name alone does not make a split.
    trains = [c for c in named if _split(c) == "train" and (only_splits or _holds_classes(c))]
    tests = [child for child in named if _split(child) != "train"]
    if train := _choose(trains):
        classes, test = _inside(train).children, _choose(tests)
        others = [child for child in children if child not in named]
        if not test and (unknown := [c.name for c in others if _shares(c, classes)]):
            raise FedsealError(
                f"{folder.path} has {some_of(unknown)} beside {train.name}, with the same classes. "
                "Name the one to test on 'test', or move it away."
            )
    elif not merge and _are_splits(children):
        raise FedsealError(
            f"{folder.path} holds {some_of([child.name for child in named])}, and no training "
            "images in a folder for each class. Store them as train/CLASS/image.png. If these "
            "are the classes, set data.subfolders = 'merge'."
        )
    elif not merge and _splits_within_classes(children):
        return _from_class_first(children)
    else:
        tests = [child for child in tests if _shares(child, children)]
        classes, test = [child for child in children if child not in tests], _choose(tests)
    return _by_class(classes, merge), _by_class(_inside(test).children, merge) if test else []


def _named_split(name: str, strict: bool) -> str | None:
    """Unless `strict`, other words may stand beside the split's, as in seg_train."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [rest for word in words if (rest := re.sub(f"({_FILLERS})+$", "", word))]
    if strict and len(words) > 1:
        return None
    return next((split for split, names in _SPLITS.items() if set(names) & set(words)), None)


def _split(folder: Folder, strict: bool = False) -> str | None:
    return _named_split(folder.name, strict)


def _choose(folders: Sequence[Folder], flat: bool = False) -> Folder | None:
    """The folder to use of those named for a split. One without class folders has no labels."""

    def rank(folder: Folder) -> int:
        order = (*_FIRST_CHOICES, "other test", "other val", "other train")
        name = folder.name.lower()
        return order.index(name if name in _FIRST_CHOICES else f"other {_split(folder)}")

    usable = sorted((folder for folder in folders if flat or folder.children), key=rank)
    if len(usable) > 1 and rank(usable[0]) == rank(usable[1]):
        raise FedsealError(
            f"Both {usable[0].path} and {usable[1].name} may be the {_split(usable[0])} set. Merge "
            "them or move one away. If they are clients, set data.partition = 'folders'."
        )
    return usable[0] if usable else None


def _inside(split: Folder) -> Folder:
    """Archives often unpack as train/train/CLASS, or as train/images/CLASS."""
    if len(split.children) != 1 or not (only := split.children[0]).is_nested:
        return split
    is_wrapper = _split(only) == _split(split) or re.fullmatch(f"({_FILLERS})+", only.name.lower())
    return _inside(only) if is_wrapper else split


def _are_splits(folders: Sequence[Folder]) -> bool:
    if len(folders) > 1 and all(map(_split, folders)):
        return True
    return {"train", "test"} <= {_split(folder, strict=True) for folder in folders}


def _holds_classes(folder: Folder) -> bool:
    return sum(not _split(child, strict=True) for child in _inside(folder).children) > 1


def _shares(folder: Folder, classes: Sequence[Folder]) -> bool:
    names = {other.name.casefold() for other in classes if other is not folder}
    return any(child.name.casefold() in names for child in _inside(folder).children)


def _all_nested(folders: Sequence[Folder]) -> bool:
    return len(folders) > 1 and all(folder.is_nested for folder in folders)


def _splits_within_classes(classes: Sequence[Folder]) -> bool:
    splits = [[_split(child, strict=True) for child in folder.children] for folder in classes]
    is_split = all("train" in found and None not in found for found in splits)
    # Subfolders in the splits would be the real classes, under clients.
    deeper = _repeated([child for folder in classes for child in folder.children])
    return _all_nested(classes) and is_split and not deeper


def _from_class_first(classes: Sequence[Folder]) -> tuple[Listing, Listing]:
    """CLASS/train/* and CLASS/test/*."""
    found: tuple[Listing, Listing] = ([], [])
    for folder in classes:
        for listing, is_train in zip(found, (True, False)):
            splits = [c for c in folder.children if (_split(c) == "train") == is_train]
            if chosen := _choose(splits, flat=True):
                listing.extend((path, folder.name) for path in sorted(chosen.all_images()))
    return found


def _repeated(folders: Sequence[Folder]) -> list[str]:
    """Names of subfolders that several of the folders have, as clients and splits have classes."""
    nested = [folder for folder in folders if folder.is_nested]
    names = Counter(child.name.casefold() for folder in nested for child in folder.children)
    # One name alone, as in CLASS/images/*, divides nothing, unless it has divisions of its own.
    if len(names) == 1:
        return _repeated([folder.children[0] for folder in nested])
    return [name for name, count in names.items() if count > 1]


def _by_class(classes: Sequence[Folder], merge: bool) -> Listing:
    if classes and not merge:
        _require_classes(classes)
    return [(path, folder.name) for folder in classes for path in sorted(folder.all_images())]


def _require_classes(folders: Sequence[Folder]) -> None:
    found = f"The folders {some_of([f.name for f in folders])} of {folders[0].path.parent}"
    if repeated := _repeated(folders):
        raise FedsealError(
            f"{found} may not be classes, as they hold folders of the same names: "
            f"{some_of(repeated)}. {_REMEDIES}"
        )
    # An archive of one class often unpacks as CLASS/CLASS, which divides nothing.
    inner = {child.name for f in folders for child in f.children if child.name != f.name}
    if _all_nested(folders) and len(inner) > 1:
        raise FedsealError(
            f"{found} may not be classes, as they hold their images in subfolders: "
            f"{some_of(sorted(inner))}. {_REMEDIES}"
        )


def require_nothing_forgotten(root: Folder, used: set[Path]) -> None:
    """Refuses to skip a further training folder, or more images than are read."""
    if len(skipped := _skipped(root, used)) > len(used):
        raise FedsealError(
            f"Only {len(used):,} images of {root.path} are in a class of the training or test set, "
            f"and {len(skipped):,} are not, such as {skipped[0]}. Store them as "
            "[train/]CLASS/image.png, or move them away."
        )


def _skipped(folder: Folder, used: set[Path]) -> list[Path]:
    """The unused images, but for those of spare test sets and of a union such as trainval."""
    skipped = [image for image in sorted(folder.images) if image not in used]
    for child in folder.children:
        if not _split(child) or not used.isdisjoint(child.all_images()):
            skipped += _skipped(child, used)
        elif _split(child) == "train" and child.children and not _is_union(child):
            raise FedsealError(
                f"{child.path} is named as training data, and another folder is already taken as "
                "that. Merge the two, or move one away."
            )
    return skipped


def _is_union(folder: Folder) -> bool:
    return any(name in folder.name.lower() for name in ("val", "test"))
