"""Who a task is for, and changing the model in a task or in its result."""

from collections.abc import Callable, Mapping

from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import ReservedHeaderKey, Shareable

from fedseal.errors import FedsealError
from fedseal.federation.likeness import LEAST_VALUES, resembles
from fedseal.flare.arrays import count_values, in_form_of, weights_in
from fedseal.models.weights import Weights


def assigned_site(fl_ctx: FLContext) -> str | None:
    """The authenticated site to which the server gave the task, or None if the task is over.

    The name in the peer context is no substitute, because the site writes that itself.
    """
    workflow = fl_ctx.get_prop(FLContextKey.RUNNER).current_wf
    task_id = fl_ctx.get_prop(FLContextKey.TASK_ID)
    assignment = workflow and workflow.controller.communicator.process_task_check(task_id, fl_ctx)
    return assignment.client.name if assignment else None


def dxo_in(shareable: Shareable) -> DXO | None:
    is_dxo = shareable.get_header(ReservedHeaderKey.CONTENT_TYPE) == "DXO"
    return from_shareable(shareable) if is_dxo else None


def withdraw(shareable: Shareable, code: str) -> Shareable:
    """Leaves only the headers and the return code. Returns the shareable as it was."""
    original = Shareable()
    original.update(shareable)
    headers = dict(shareable.get(ReservedHeaderKey.HEADERS) or {})
    shareable.clear()
    shareable[ReservedHeaderKey.HEADERS] = headers
    shareable.set_return_code(code)
    return original


def replace_model(fl_ctx: FLContext, model_for: Callable[[str, Weights], Weights]) -> None:
    """Put the site's own model into an outgoing task. `model_for` gets the site and the weights.

    FLARE sends the task even if this fails, so the task is empty until its model is ready.
    """
    outgoing = fl_ctx.get_prop(FLContextKey.TASK_DATA)
    task = withdraw(outgoing, ReturnCode.TASK_DATA_FILTER_ERROR)
    if (site := assigned_site(fl_ctx)) is None:
        return
    dxo = dxo_in(task)
    weights = weights_in(dxo.data) if dxo and dxo.data_kind == DataKind.WEIGHTS else {}
    _require_no_other_model(task, dxo, weights, fl_ctx.get_prop(FLContextKey.TASK_NAME))
    if dxo and weights:
        # All sites share the DXO and its arrays, so neither may be changed in place.
        own = in_form_of(model_for(site, weights), dxo.data)
        DXO(dxo.data_kind, own, dict(dxo.meta)).update_shareable(task)
    outgoing.update(task)


def _require_no_other_model(task: Shareable, dxo: DXO | None, weights: Weights, name: str) -> None:
    meta = dxo.meta if dxo else {}
    # A control variate in the meta data is as large as the model, and gives none of it away.
    tables = (weights_in(value) for value in meta.values() if isinstance(value, Mapping))
    others = count_values(task) - count_values(weights) - (count_values(meta) if weights else 0)
    if others >= LEAST_VALUES or any(resembles(table, weights) for table in tables):
        raise FedsealError(
            f"The task '{name}' holds what may be a model, in a form that cannot be marked. Send "
            "a model as named arrays of the kind WEIGHTS, and nowhere else in the task. If the "
            f"task holds no model, give add_fingerprints unmarked=['{name}']."
        )
