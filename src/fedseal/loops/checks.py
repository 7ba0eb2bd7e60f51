"""What is checked before a user's own training begins."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from fedseal.errors import FedsealError
from fedseal.federation.screening import Screening
from fedseal.models.layout import examine
from fedseal.models.weights import Weights
from fedseal.schemes.robwe.enrolment import capacity_problems
from fedseal.schemes.robwe.settings import RobWESettings
from fedseal.settings import MAX_CLIENTS, Settings

Own = TypeVar("Own", bound=Settings)


def check_model(
    model: nn.Module,
    example: Tensor,
    *,
    head: Sequence[str] | None = None,
    classes: int | None = None,
    clients: int = 1,
) -> list[str]:
    """Every problem that would stop RobWE on this model, each with its remedy. Empty if none.

    `example` is a batch of inputs. `head` names the private modules: by default, the last layer
    that runs.
    """
    require_clients(clients)
    layout, problems = examine(model, example, head, classes)
    return problems + (capacity_problems(layout, clients, RobWESettings()) if layout else [])


def require_clients(clients: int) -> None:
    if not isinstance(clients, int) or not 1 <= clients <= MAX_CLIENTS:
        raise FedsealError(f"clients must be a whole number from 1 to {MAX_CLIENTS}.")


def settings_from(
    kind: type[Own], paper: Mapping[str, Any], preset: str, given: Mapping[str, Any]
) -> tuple[Own, Screening]:
    """Keyword arguments, sorted into a scheme's settings and those of screening."""
    if preset not in ("default", "paper"):
        raise FedsealError(f"preset is 'default' or 'paper', not {preset!r}.")
    screening = {name: value for name, value in given.items() if name in Screening.model_fields}
    own = {name: value for name, value in given.items() if name not in screening}
    return kind.checked({**paper, **own} if preset == "paper" else own), Screening.checked(
        screening
    )


def require_form(weights: Mapping[str, Tensor], expected: Weights, subject: str) -> None:
    for name, tensor in expected.items():
        if name not in weights or weights[name].shape != tensor.shape:
            raise FedsealError(
                f"{subject} has no {name} of shape {tuple(tensor.shape)}. "
                "Every party must use the same model and the same head."
            )
