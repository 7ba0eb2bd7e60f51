"""The server's component that runs Sanitizer through a job's FedAvg workflow."""

from collections.abc import Mapping
from pkgutil import resolve_name
from threading import Lock
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.abstract.model import ModelLearnableKey, make_model_learnable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.workflows.fedavg import FedAvg
from torch import nn

from fedseal.errors import FedsealError
from fedseal.federation.checkpoint import REGISTRY_FILE
from fedseal.federation.exchange import Exchange
from fedseal.flare.aggregator import SchemeAggregator
from fedseal.flare.component import ServerComponent, was_aborted
from fedseal.flare.fingerprints import SiteFingerprints
from fedseal.flare.tasks import replace_model
from fedseal.models.weights import Weights
from fedseal.registry.registry import load_registry
from fedseal.schemes.sanitizer.server import Sanitizer


class SiteSanitizer(ServerComponent):
    """What `add_sanitizer` adds to a job. `defence` names a function as MODULE:NAME."""

    component_id = "fedseal_sanitizer"
    _controller: FedAvg
    _exchange: Exchange

    def __init__(self, folder: str, defence: str, options: Mapping[str, Any]) -> None:
        super().__init__(folder)
        self.defence, self.options = defence, dict(options)
        self._aggregator: SchemeAggregator | None = None
        """Set while the job trains."""
        self._fingerprints: SiteFingerprints | None = None
        self._lock = Lock()  # FLARE serves each site in a thread of its own

    def on_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            self._controller = _training_controller(fl_ctx)
        elif event_type == AppEventType.INITIAL_MODEL_LOADED and not was_aborted(fl_ctx):
            self._begin(fl_ctx)
        elif event_type == EventType.BEFORE_TASK_DATA_FILTER and self._aggregator:
            replace_model(fl_ctx, self._model_for)
        elif event_type == EventType.END_WORKFLOW and self._aggregator:
            self._finish(self._aggregator, fl_ctx)

    def _begin(self, fl_ctx: FLContext) -> None:
        engine = fl_ctx.get_engine()
        sites = sorted(client.name for client in engine.get_clients())
        self._exchange = self._open(sites).exchange()
        server, aggregator = (
            self._exchange.server,
            SchemeAggregator(self._exchange, self._controller),
        )
        if fingerprints := engine.get_component(SiteFingerprints.component_id):
            server.use_fingerprints(fingerprints.keeper)
            fingerprints.is_delegated = fingerprints.has_issued = True
            self._fingerprints = fingerprints
        server.require_keeper()
        aggregator.begin(fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)[ModelLearnableKey.WEIGHTS])
        for site in sites:
            aggregator.client_of(site)
        self._aggregator = self._controller.aggregator = aggregator
        self.log_info(
            fl_ctx, f"Publish this registry digest now, to date the keys: {server.digest}"
        )

    def _open(self, sites: list[str]) -> Sanitizer:
        model = getattr(self._controller.persistor, "model", None)
        if not isinstance(model, nn.Module):
            raise FedsealError("Sanitizer runs the model, so give the recipe a PyTorch `model`.")
        names, clients = sites, len(sites)
        if (self.path / REGISTRY_FILE).exists():
            members = load_registry(self.path / REGISTRY_FILE).members.current
            names, clients = [], len(members.keys() - {None})
        defence = resolve_name(self.defence)()
        return Sanitizer(
            model, defence, clients=clients, folder=self.path, names=names, **self.options
        )

    def _model_for(self, site: str, _: Weights) -> Weights:
        assert self._aggregator
        with self._lock:
            return self._aggregator.model_for(site)

    def _finish(self, aggregator: SchemeAggregator, fl_ctx: FLContext) -> None:
        """The relearnt model replaces the job's last and best, which may both hold backdoors."""
        self._aggregator = None
        if was_aborted(fl_ctx):
            return
        aggregator.rounds.require_training()
        self._exchange.finish()
        final = aggregator.parameters()
        learnable = make_model_learnable(final, {})
        fl_ctx.set_prop(AppConstants.GLOBAL_MODEL, learnable, private=True, sticky=True)
        self._controller.save_model(FLModel(params=final))
        self.fire_event(AppEventType.GLOBAL_BEST_MODEL_AVAILABLE, fl_ctx)
        server = self._exchange.server
        for client in range(server.clients):
            self.log_info(fl_ctx, f"{server.name_of(client)}'s key is {server.key_file(client)}.")
        if self._fingerprints:  # a later workflow, such as an evaluation, is fingerprinted too
            self._fingerprints.is_delegated = False


def _training_controller(fl_ctx: FLContext) -> FedAvg:
    first = fl_ctx.get_prop(FLContextKey.RUNNER).config.workflows[0].controller
    if not isinstance(first, FedAvg) or first.model is not None:
        raise FedsealError("Sanitizer needs a job that begins with FedAvg of a PyTorch `model`.")
    if first.exclude_vars:
        raise FedsealError("Sanitizer needs the whole model. Leave out the recipe's exclude_vars.")
    return first
