"""The lines that a user adds to a recipe."""

import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

from nvflare.recipe.fedavg import FedAvgRecipe
from nvflare.recipe.spec import Recipe

from fedseal.errors import FedsealError
from fedseal.federation.keywords import scheme_settings, screening_settings
from fedseal.federation.screening import Screening
from fedseal.federation.signatures import takes_settings
from fedseal.flare.component import ServerComponent
from fedseal.flare.fingerprints import SiteFingerprints
from fedseal.flare.sanitizer import SiteSanitizer
from fedseal.schemes.sanitizer.scheme import SanitizerScheme
from fedseal.schemes.sanitizer.settings import SanitizerSettings
from fedseal.storage import as_list, as_path

_UNSUITABLE = {
    "nvflare.app_opt.pt.recipes.swarm": "its sites pass the model among themselves",
    "nvflare.app_opt.pt.recipes.fedavg_he": "its server cannot read the encrypted model",
    "nvflare.app_opt.flower": "its Flower app takes fedseal.flower.FingerprintStrategy",
    "nvflare.app_opt.xgboost": "its trees have no weights",
    "nvflare.collab": "its server sends no tasks",
    "nvflare.edge": "its devices are not sites with names",
}


def add_fingerprints(
    recipe: Recipe,
    folder: str | os.PathLike[str],
    strength: float | None = None,
    *,
    budget_mb: float | None = None,
    frozen: Iterable[str] = (),
    unmarked: Iterable[str] = (),
) -> None:
    """Give each site its own copy of every model that the job's server sends, under its name.

    Each result is restored before the job reads it. The sites need no change, and no fedseal.

    Args:
        recipe: A recipe whose server sends the weights, such as FedAvg, FedOpt or Cyclic.
        folder: The keeper's folder, on the server and outside FLARE's workspace. A later job goes
            on with the same one.
        strength: The offset's size as a share of each weight. By default it follows the model.
        budget_mb: The disk space for unmarked models, of which the oldest go first.
        frozen: Patterns of the names of tensors that get no offset.
        unmarked: The names of tasks that hold many numbers but no model, and are sent as they are.

    Raises:
        FedsealError: The recipe cannot be fingerprinted, or already is. A later fault, such as a
            model that cannot be marked, stops the job with its cause in the server's log.
    """
    if not isinstance(recipe, Recipe):
        raise FedsealError(f"Give one of FLARE's recipes, not {type(recipe).__name__}.")
    for kind in type(recipe).__mro__:
        for module, reason in _UNSUITABLE.items():
            if kind.__module__.startswith(module):
                raise FedsealError(f"{kind.__name__} cannot be fingerprinted: {reason}.")
    _require_no_packed_checkpoint(recipe)
    lists = as_list(frozen), as_list(unmarked)
    _add(recipe, SiteFingerprints(_on_server(folder), strength, budget_mb, *lists))


@takes_settings(SanitizerSettings, Screening)
def add_sanitizer(
    recipe: Recipe,
    defence: Callable[[], Any],
    *,
    folder: str | os.PathLike[str],
    resume: bool = False,
    seed: int = 0,
    preset: str = "default",
    **settings: Any,
) -> None:
    """Show each site's upload to a `Sanitizer`, and end the job with the relearnt model.

    The sites need no change. Each gets a key in `folder`, under its name in the registry.

    Args:
        recipe: A FedAvg recipe of a PyTorch image classifier.
        defence: A function that the server calls for a Dataset of clean (image, label) pairs that
            no site has, with images in [0, 1]. Its module goes into the job, and the data do not.
        folder: Gets every key, the registry, a checkpoint a round and the final model. It is on
            the server, and outside FLARE's workspace.
        resume: Whether to go on from the checkpoint in `folder`, for the recipe's rounds more.
        seed: Decides the server's searches and its relearning, and not the keys.
        preset: "default", or "paper" for the published steps in place of the defaults below.
        **settings: Those of [sanitizer] and [screening].

    Raises:
        FedsealError: The recipe is not FedAvg, a setting is invalid, or the server could not
            import `defence`. A later fault stops the job, with its cause in the server's log.
    """
    if not isinstance(recipe, FedAvgRecipe):
        raise FedsealError(f"Sanitizer needs a FedAvgRecipe, not {type(recipe).__name__}.")
    scheme_settings(SanitizerScheme(), preset, settings)
    screening_settings(settings)
    name = f"{defence.__module__}:{defence.__qualname__}" if inspect.isfunction(defence) else ""
    if not name or "<" in name or name.startswith("__main__:"):
        raise FedsealError(
            "The server imports `defence` and calls it, so give a function without arguments, "
            "from the top level of another module than the job's script."
        )
    options = {"resume": resume, "seed": seed, "preset": preset, **settings}
    _add(recipe, SiteSanitizer(_on_server(folder), name, options))
    if not name.startswith("fedseal."):
        recipe.add_server_file(inspect.getfile(defence))


def _require_no_packed_checkpoint(recipe: Recipe) -> None:
    """Recipes keep it under several names, such as `initial_ckpt` and `eval_ckpt`."""
    for name, checkpoint in vars(recipe).items():
        if name.endswith("ckpt") and checkpoint and not as_path(checkpoint).is_absolute():
            raise FedsealError(
                f"FLARE would pack {checkpoint} into the job, and so give it to every site "
                "unmarked. Give the recipe the checkpoint's absolute path on the server."
            )


def _add(recipe: Recipe, component: ServerComponent) -> None:
    # A recipe has no method for a component. This one calls any object's `add_to_fed_job`.
    recipe.add_server_output_filter(component)


def _on_server(folder: str | os.PathLike[str]) -> str:
    """The server works in another directory, and may have another home."""
    path = as_path(folder)
    return str(path if str(path).startswith("~") else path.absolute())
