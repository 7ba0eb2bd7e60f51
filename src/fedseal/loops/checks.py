"""What is checked before a user's own training begins."""

from collections.abc import Sequence
from numbers import Integral

from torch import nn

from fedseal.errors import FedsealError
from fedseal.models.calls import Inputs
from fedseal.models.layout import examine
from fedseal.schemes.robwe.enrolment import capacity_problems
from fedseal.schemes.robwe.settings import RobWESettings
from fedseal.settings import MAX_CLIENTS


def check_model(
    model: nn.Module,
    example: Inputs,
    *,
    head: Sequence[str] | None = None,
    classes: int | None = None,
    clients: int = 1,
) -> list[str]:
    """Every problem that would stop RobWE on this model, each with its remedy. Empty if none.

    `example` is a batch of inputs: a tensor, a tuple or a dict. `head` names the private modules.
    By default it is a pretrained model's task head, or else the last layer that runs.
    """
    require_clients(clients)
    layout, problems = examine(model, example, head, classes)
    return problems + (capacity_problems(layout, clients, RobWESettings()) if layout else [])


def require_clients(clients: int) -> None:
    if not isinstance(clients, Integral) or not 1 <= clients <= MAX_CLIENTS:
        raise FedsealError(f"clients must be a whole number from 1 to {MAX_CLIENTS}.")
