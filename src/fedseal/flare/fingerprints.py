"""The server's component that gives each site a copy of its own, and restores its results."""

from collections.abc import Sequence
from functools import partial
from threading import RLock

from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReturnCode, ServerCommandKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

from fedseal.errors import FedsealError
from fedseal.federation.likeness import LEAST_VALUES
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.flare.arrays import count_values, in_form_of, materialised, plus, weights_in
from fedseal.flare.component import ServerComponent, was_aborted
from fedseal.flare.origins import origin_of
from fedseal.flare.tasks import dxo_in, replace_model, withdraw
from fedseal.models.weights import Weights

_SENDER = "fedseal_sender"


class SiteFingerprints(ServerComponent):
    """What `add_fingerprints` adds to a job."""

    component_id = "fedseal_fingerprints"
    keeper: Fingerprinter

    def __init__(
        self,
        folder: str,
        strength: float | None = None,
        budget_mb: float | None = None,
        frozen: Sequence[str] = (),
        unmarked: Sequence[str] = (),
    ) -> None:
        super().__init__(folder)
        self.strength, self.budget_mb = strength, budget_mb
        self.frozen, self.unmarked = list(frozen), list(unmarked)
        self.is_delegated = False
        """True while a scheme's server issues and restores with `keeper`."""
        self.has_issued = False
        self._sent: dict[str, tuple[str, Weights]] = {}
        """Each site's last task that had a model, and that model unmarked."""
        self._awaits_aggregate = False
        self._lock = RLock()  # FLARE serves each site in a thread of its own

    def on_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if self.is_delegated:
            return
        match event_type:
            case EventType.START_RUN:
                self.keeper = Fingerprinter(
                    self.path, self.strength, budget_mb=self.budget_mb, frozen=self.frozen
                )
            case EventType.BEFORE_TASK_DATA_FILTER:
                if fl_ctx.get_prop(FLContextKey.TASK_NAME) not in self.unmarked:
                    replace_model(fl_ctx, partial(self._issue, fl_ctx))
            case EventType.BEFORE_TASK_RESULT_FILTER:
                # The server sets this header from the site's token. A filter may drop it.
                client = fl_ctx.get_prop(FLContextKey.TASK_RESULT).get_header(
                    ServerCommandKey.FL_CLIENT
                )
                fl_ctx.set_prop(_SENDER, client.name, private=True, sticky=False)
            case EventType.AFTER_TASK_RESULT_FILTER:
                self._take_result(fl_ctx)
            case AppEventType.AFTER_SHAREABLE_TO_LEARNABLE | EventType.END_WORKFLOW:
                self._remember_aggregate(fl_ctx)
            case EventType.ABOUT_TO_END_RUN if not self.has_issued and not was_aborted(fl_ctx):
                raise FedsealError(
                    "No task of this job's server carried a model, so no site has a fingerprint. "
                    "Fingerprints need a workflow in which the server sends the weights."
                )

    def _issue(self, fl_ctx: FLContext, site: str, weights: Weights) -> Weights:
        rounds_before = fl_ctx.get_prop(FLContextKey.TASK_DATA).get_header(
            AppConstants.CURRENT_ROUND
        )
        round = None if rounds_before is None else rounds_before + 1
        with self._lock:
            copy = self.keeper.issue(weights, site, round)
        self._sent[site] = fl_ctx.get_prop(FLContextKey.TASK_ID), weights
        self.has_issued = True
        return copy

    def _take_result(self, fl_ctx: FLContext) -> None:
        """A result that cannot be restored becomes an error, which the job treats as any other."""
        incoming, site = fl_ctx.get_prop(FLContextKey.TASK_RESULT), fl_ctx.get_prop(_SENDER)
        if incoming.get_return_code() not in (ReturnCode.OK, ReturnCode.EARLY_TERMINATION):
            return
        task_id, sent = self._sent.get(site, ("", {}))
        is_answer = task_id == fl_ctx.get_prop(FLContextKey.TASK_ID)
        result = withdraw(incoming, ReturnCode.TASK_RESULT_FILTER_ERROR)
        try:
            with self._lock:
                self._restore(result, site, sent if is_answer else None)
        except (FedsealError, ValueError) as error:  # FLARE's own, for a malformed DXO
            self.log_error(fl_ctx, f"The result of {site} is refused. {error}")
        else:
            incoming.update(result)

    def _restore(self, result: Shareable, site: str, sent: Weights | None) -> None:
        dxo = dxo_in(result)
        if not dxo or dxo.data_kind not in (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF):
            is_report = dxo is not None and dxo.data_kind == DataKind.METRICS
            if sent and not is_report and count_values(dxo or result) >= LEAST_VALUES:
                raise FedsealError("It is neither WEIGHTS nor WEIGHT_DIFF, so its offset may stay.")
            return
        parameters = materialised(dxo.data)
        if not parameters:
            return
        upload = weights_in(parameters)
        if dxo.data_kind == DataKind.WEIGHTS:
            # For cross-site evaluation a site submits its model of some round, to go to the others.
            origin = sent or origin_of(upload, site, self.path)
            restored = self.keeper.restore(upload, site, origin) if origin else upload
        elif sent:
            # The offset cancels in a difference, except in layers for which the site kept its own.
            trained = plus(upload, self.keeper.issue(sent, site, list_again=False))
            restored = plus(self.keeper.restore(trained, site, sent), sent, sign=-1)
        else:
            return
        self._awaits_aggregate |= sent is not None
        DXO(dxo.data_kind, in_form_of(restored, parameters), dxo.meta).update_shareable(result)

    def _remember_aggregate(self, fl_ctx: FLContext) -> None:
        model = fl_ctx.get_prop(AppConstants.GLOBAL_MODEL) or {}
        weights = weights_in(model.get(ModelLearnableKey.WEIGHTS) or {})
        if self._awaits_aggregate and weights:
            with self._lock:
                self.keeper.remember(weights)
                self._awaits_aggregate = False
