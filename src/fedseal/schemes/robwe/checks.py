"""Checking a user's model for RobWE, before any training."""

from collections.abc import Sequence

from torch import nn

from fedseal.default_device import ignores_default_device
from fedseal.federation.opening import require_clients
from fedseal.models.calls import Inputs
from fedseal.models.layout import examine
from fedseal.schemes.robwe.enrolment import capacity_problems
from fedseal.schemes.robwe.settings import RobWESettings


@ignores_default_device
def check_model(
    model: nn.Module,
    example: Inputs,
    *,
    head: Sequence[str] | None = None,
    classes: int | None = None,
    clients: int = 1,
) -> list[str]:
    """Find every problem that would stop RobWE on a model.

    Args:
        model: The model, which is left as it is.
        example: A batch of inputs: a tensor, a tuple or a dict.
        head: The names of the private modules. By default it is a pretrained model's task head,
            or else the last layer that runs, with earlier ones until it holds a conclusive mark.
        classes: How many classes the model must score, if it is a classifier.
        clients: How many clients must find room for a slice in the body.

    Returns:
        The problems, each with its remedy. The list is empty if there are none.

    Raises:
        FedsealError: `clients` is not a possible number of clients.
    """
    require_clients(clients)
    layout, problems = examine(model, example, head, classes)
    return problems + (capacity_problems(layout, clients, RobWESettings()) if layout else [])
