"""Sanitising a weights file, with clean images from a source as an experiment names it."""

import logging
from pathlib import Path

from torch import nn

from fedseal.devices import choose_device
from fedseal.errors import FedsealError
from fedseal.formats.decoding import effective_name
from fedseal.formats.matching import OtherArchitecture
from fedseal.models.build import BUILT_IN
from fedseal.schemes.sanitizer.finished import Sanitized, Stages, sanitize_with
from fedseal.simulation.data.description import describe
from fedseal.simulation.data.sources import load
from fedseal.simulation.experiment.loading import merged, parse_overrides
from fedseal.simulation.experiment.settings import Data
from fedseal.storage import write_weights
from fedseal.suspects.building import float_shapes
from fedseal.suspects.opening import open_suspect
from fedseal.suspects.suspect import Suspect

log = logging.getLogger("fedseal")


def sanitize_file(
    file: Path,
    name: str | None,
    source: str,
    assignments: list[str],
    out: Path,
    steps: int | None,
    seed: int,
    progress: Stages,
) -> Sanitized:
    """Writes the sanitised weights to `out`, and never over a file."""
    if out.suffix != ".safetensors":
        raise FedsealError(f"The result is a safetensors file, so {out} must end in .safetensors.")
    if out.exists():
        raise FedsealError(f"{out} exists already. Name a new file.")
    changes = merged(parse_overrides(assignments), {"data.source": source})
    if others := [name for name in changes if name not in ("data", "device")]:
        raise FedsealError(f"--set takes only data.NAME and device here, and not {others[0]}.")
    data, device = Data.checked(changes["data"]), choose_device(changes.get("device", "auto"))
    stored = open_suspect(file)
    stored.require_weights()
    recorded = stored.about.get("model")
    if name is None and not recorded:
        raise FedsealError(
            f"{file} does not say which model it is. Name it with --model: "
            f"{', '.join(BUILT_IN)}, timm:NAME or file.py:build."
        )
    corpus = load(data.source, data)
    log.info("%s", describe(corpus))
    shape, classes = tuple(corpus.train.probe().shape[1:]), len(corpus.class_names)
    model = _whole_model(stored, name, shape, classes).to(device)
    if data.normalisation:
        data.normalisation.attach(model, device)
    out.parent.mkdir(parents=True, exist_ok=True)
    names = corpus.class_names
    result = sanitize_with(model, corpus.train, corpus.test, steps, seed, progress, names)
    write_weights(out, model.state_dict(), {"model": recorded} if recorded else {})
    return result


def _whole_model(
    stored: Suspect, name: str | None, shape: tuple[int, ...], classes: int
) -> nn.Module:
    """The file's one model, in an architecture that leaves out none of its layers."""
    misfit = f"{stored.name} does not fit {name or 'its architecture'} with {classes} classes"
    try:
        models = stored.built(name, shape, classes)
    except OtherArchitecture as error:
        # The rest of that message is advice for checking a suspect.
        difference = str(error).split(". ")[0].replace("The suspect", "The file")
        raise FedsealError(f"{misfit}. {difference}. Check --model and the classes.") from None
    if len(models) > 1:
        raise FedsealError(
            f"{stored.name} holds {len(models)} sets of weights for this model, such as a model "
            "and its running average. Save the one to sanitise in a file of its own."
        )
    held = stored.copies(float_shapes(models[0]))[0].everything
    used = {*models[0].state_dict(), *map(effective_name, models[0].state_dict())}
    if unused := [one for one in held if one.endswith(".weight") and one not in used]:
        raise FedsealError(f"{misfit}. The architecture has no {unused[0]}. Check --model.")
    return models[0]
