from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, out, print_json
from fedseal.errors import FedsealError, nearest


def issue(
    model: Annotated[
        Path, typer.Argument(help="A weights file, a Hugging Face folder or an adapter folder.")
    ],
    to: Annotated[list[str], typer.Option(metavar="NAME", help="A recipient. Repeat for more.")],
    keys: Annotated[
        Path, typer.Option(metavar="DIR", help="Keeps the secret, the record and the model.")
    ],
    folder: Annotated[Path, typer.Option("--out", metavar="DIR", help="Copies go to DIR/NAME/.")],
    strength: Annotated[
        float | None, typer.Option(metavar="X", help="In deviations. By default, by the size.")
    ] = None,
    frozen: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Tensors that are public, and so get no offset."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give each recipient a copy of a model with its own fingerprint."""
    from fedseal.evidence.suspects import open_suspect, save_like
    from fedseal.fingerprints.folder import find_keeper
    from fedseal.fingerprints.issuing import Fingerprinter, recipient_name

    names = list(dict.fromkeys(map(recipient_name, to)))
    keys = find_keeper(keys) or keys
    _require_places(model, names, keys, folder)
    weights = dict(open_suspect(model).require_weights())
    for pattern in frozen or ():
        if not any(fnmatchcase(name, pattern) for name in weights):
            raise FedsealError(f"No tensor matches '{pattern}'. {nearest(pattern, weights)}")
    keeper = Fingerprinter(keys, strength, frozen=frozen or ())
    copies = {}
    for name in names:
        copy = keeper.issue(weights, to=name)
        changed = {key: tensor for key, tensor in copy.items() if not tensor.equal(weights[key])}
        copies[name] = str(save_like(model, changed, folder / name))
        if not as_json:
            out.print(f"{name}: {copies[name]}")
    if as_json:
        return print_json({"copies": copies})
    return out.print(f"Keep {keys} secret, and back it up: tracing needs it.")


def _require_places(model: Path, names: list[str], keys: Path, folder: Path) -> None:
    if not model.exists():
        raise FedsealError(f"Cannot read the model {model}: No such file or directory.")
    if keys.resolve().is_relative_to(model.resolve()):
        raise FedsealError(f"{keys} is inside the model's folder, so every copy would hold it.")
    for name in names:
        if name.startswith(".") or "/" in name or "\\" in name:
            raise FedsealError(f"'{name}' cannot name a folder. Use no slash and no leading dot.")
        own = (folder / name).resolve()
        if keys.resolve().is_relative_to(own) or model.resolve().is_relative_to(own):
            raise FedsealError(f"{own} goes to '{name}', and would hold the keys or the model.")
    if len({name.casefold() for name in names}) < len(names):
        raise FedsealError("Two names differ only in case, and could end up sharing a folder.")
