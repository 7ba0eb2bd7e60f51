"""Reading training replies, and making them alike for a strategy of Flower's."""

from collections.abc import Mapping
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict


def metrics_in(reply: Message) -> dict[str, Any]:
    records = list(reply.content.metric_records.values())
    return dict(records[0]) if len(records) == 1 else {}


def made_alike(
    replies: Mapping[int, Message],
    accepted: Mapping[int, tuple[ArrayRecord, float]],
    count_name: str,
) -> list[Message]:
    """Flower's strategies give up the whole round over one reply that differs from the rest."""
    metrics = {client: metrics_in(replies[client]) for client in accepted}
    shared = {
        name
        for name, value in next(iter(metrics.values()), {}).items()
        if all(name in own and _length(own[name]) == _length(value) for own in metrics.values())
    }
    alike = [replies[client] for client in accepted]
    arrays_name, metrics_name = "arrays", "metrics"
    if alike:  # a user's strategy may look its records up by name
        arrays_name = next(iter(alike[0].content.array_records))
        metrics_name = next(iter(alike[0].content.metric_records), metrics_name)
    for reply, (client, (arrays, count)) in zip(alike, accepted.items()):
        own = {name: value for name, value in metrics[client].items() if name in shared}
        records: dict[str, Any] = {
            **reply.content.config_records,
            arrays_name: arrays,
            metrics_name: MetricRecord(own | {count_name: count}),
        }
        reply.content = RecordDict(records)
    return alike


def _length(value: object) -> int | None:
    return len(value) if isinstance(value, list) else None
