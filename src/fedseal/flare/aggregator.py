"""A scheme's server in the place of FedAvg's aggregator, around the job's own."""

from collections.abc import Mapping
from typing import Any

from nvflare.apis.fl_constant import FLMetaKey
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
from nvflare.app_common.workflows.fedavg import FedAvg

from fedseal.federation.exchange import Exchange
from fedseal.federation.rounds import Rounds
from fedseal.flare.arrays import in_form_of, materialised, plus, weights_in
from fedseal.models.weights import Weights

_COUNT = FLMetaKey.NUM_STEPS_CURRENT_ROUND


class SchemeAggregator(ModelAggregator):
    """Shows each result to the server, and has the job average those that the server accepts."""

    def __init__(self, exchange: Exchange, controller: FedAvg) -> None:
        super().__init__()
        self._exchange, self._server = exchange, exchange.server
        self._inner: ModelAggregator | None = controller.aggregator
        self._site_weights: Mapping[str, float] = controller.aggregation_weights or {}
        self.fl_ctx = self._inner.fl_ctx if self._inner else None
        self.rounds = Rounds(self._server, averages_outside=True)
        self._form: dict[str, Any] = {}
        self._results: dict[int, FLModel] = {}

    def begin(self, parameters: dict[str, Any]) -> None:
        """`parameters` is the job's first model. After a restart it becomes the stored one."""
        first = self._exchange.first_model(weights_in(parameters))
        self._server.start_from(first, "The job's model")
        self._form = dict(parameters)
        parameters.update(self.parameters())

    def parameters(self) -> dict[str, Any]:
        """The shared model, in the job's kind of arrays."""
        weights = {name: tensor.clone() for name, tensor in self._server.weights.items()}
        return in_form_of(self._server.with_aliases(weights), self._form)

    def client_of(self, site: str) -> int:
        """A site that is new to the registry joins it."""
        names = [self._server.name_of(client) for client in range(self._server.clients)]
        return names.index(site) if site in names else self._server.add_client(site)

    def model_for(self, site: str) -> Weights:
        delivery = self._exchange.delivery(self.client_of(site))
        return self._server.with_aliases(delivery.weights if delivery else self._server.weights)

    def reset_stats(self) -> None:
        self._server.start_from(self._server.weights, "The job's model")
        self._results = {}
        if self._inner:
            self._inner.reset_stats()

    def accept_model(self, model: FLModel) -> None:
        site = model.meta["client_name"]  # the controller sets it, from the authenticated client
        client, weights = self.client_of(site), weights_in(materialised(model.params))
        if model.params_type == ParamsType.DIFF:
            sent = self._server.with_aliases(self._server.model_for(client))
            weights = sent | plus(weights, sent)
        counts = {_COUNT: model.meta.get(_COUNT) or 1}
        self._server.receive(self._exchange.upload_of(client, weights, {}, counts, _COUNT))
        self._results.setdefault(client, _with(model, {}, model.meta))

    def aggregate_model(self) -> FLModel:
        server, averaged, result = self._server, None, FLModel(params={})
        if accepted := [self._as_result(c, *held) for c, held in server.accepted().items()]:
            result = self._average(accepted)
            averaged = weights_in(result.params)
            if result.params_type == ParamsType.DIFF:
                averaged = server.weights | plus(averaged, server.weights)
        self.rounds.close(averaged)
        return FLModel(ParamsType.FULL, self.parameters(), metrics=result.metrics, meta=result.meta)

    def _as_result(self, client: int, weights: Weights, count: float) -> FLModel:
        """A screened upload, as the kind of result that its site sent."""
        result, shared = self._results[client], self._server.weights
        if result.params_type == ParamsType.DIFF:
            weights = plus(weights, shared, sign=-1)
        if not self._inner:
            count *= self._site_weights.get(result.meta["client_name"], 1)
        parameters = in_form_of(self._server.with_aliases(weights), self._form)
        return _with(result, parameters, result.meta | {_COUNT: count})

    def _average(self, results: list[FLModel]) -> FLModel:
        if not self._inner:
            return FedAvg.aggregate_fn(results)
        for result in results:
            self._inner.accept_model(result)
        return self._inner.aggregate_model()


def _with(model: FLModel, parameters: dict[str, Any], meta: dict[str, Any]) -> FLModel:
    return FLModel(
        model.params_type,
        parameters,
        metrics=model.metrics,
        current_round=model.current_round,
        meta=meta,
    )
