"""The base of every strategy that works around the user's own."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

_STEPS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")


class StrategyWrapper(Strategy):
    """A strategy that passes each step on to `inner`. Subclasses act before and after it."""

    def __init__(self, inner: Strategy) -> None:
        self.inner = inner
        self._inner_steps = {name: getattr(inner, name) for name in _STEPS}

    @property
    def count_name(self) -> str:
        """The metric by which replies are weighted. Flower's DP wrappers keep it a level down."""
        strategy: Any = self.inner
        while strategy is not None and not hasattr(strategy, "weighted_by_key"):
            strategy = getattr(strategy, "strategy", None) or getattr(strategy, "inner", None)
        return getattr(strategy, "weighted_by_key", "num-examples")

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """As Flower's. An inner strategy's own `start` is run, with this one's steps in it."""
        if type(self.inner).start is Strategy.start:
            return super().start(*args, **kwargs)
        vars(self.inner).update({name: getattr(self, name) for name in _STEPS})
        try:
            return self.inner.start(*args, **kwargs)
        finally:
            vars(self.inner).update(self._inner_steps)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._inner_steps["configure_train"](server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self._inner_steps["aggregate_train"](server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._inner_steps["configure_evaluate"](server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._inner_steps["aggregate_evaluate"](server_round, replies)

    def summary(self) -> None:
        self.inner.summary()
