"""Hostile uploads are rejected or bounded, and the round goes on."""

from dataclasses import replace

import pytest
import torch
from support import assert_close, parties_of

from fedseal.federation.recipe import Job
from fedseal.federation.training import Trainer

NAME = "fc1.weight"


class Round:
    """A server, and the honest uploads of its first round."""

    def __init__(self, scheme="fedavg", **screening):
        changes = {"scheme.name": scheme, "screening": screening, "sanitizer.recovery_steps": 1}
        parties = parties_of(changes)
        self.server, self.sent = parties.server, parties.server.broadcast()
        trainer = Trainer(parties.setup.model, parties.setup.recipe)
        self.uploads = [
            client.upload(0, trainer.train(Job(client.plan(self.sent), data)), len(data))
            for client, data in zip(parties.clients[:3], parties.data)
        ]

    def close(self, uploads):
        for upload in uploads:
            self.server.receive(upload)
        return self.server.close_round(save=False)


def changed(change, name=NAME):
    return lambda u: replace(u, weights=u.weights | {name: change(u.weights[name])})


def spoilt(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor(1), value).view_as(tensor)


HOSTILE = {
    "NaN": (changed(spoilt(torch.nan)), "NaN"),
    "infinite": (changed(spoilt(torch.inf)), "infinite"),
    "NaN statistic": (changed(spoilt(torch.nan), "bn1.running_mean"), "NaN"),
    "negative variance": (changed(spoilt(-1), "bn1.running_var"), "negative variance"),
    "huge": (changed(lambda t: t * 1e6), "too large"),
    "shape": (changed(lambda t: t[1:]), "wrong shape"),
    "type": (changed(torch.Tensor.long), "wrong type"),
    "no tensor": (changed(torch.Tensor.tolist), "lacks"),
    "missing name": (lambda u: replace(u, weights={NAME: u.weights[NAME]}), "lacks"),
    "extra name": (lambda u: replace(u, weights=u.weights | {"x": torch.ones(1)}), "not sent"),
    "no weights": (lambda u: replace(u, weights=None), "no named tensors"),
    "negative count": (lambda u: replace(u, samples=-5), "sample count"),
    "text count": (lambda u: replace(u, samples="9"), "sample count"),
    "stranger": (lambda u: replace(u, client=99), "unknown client"),
    "wrong round": (lambda u: replace(u, round=7), "not made for round"),
}


@pytest.mark.parametrize("scheme", ["fedavg", "robwe", "sanitizer"])
def test_a_bad_upload_counts_neither_in_the_sum_nor_in_the_divisor(scheme, caplog):
    attacked, clean = Round(scheme), Round(scheme)
    victim, *honest = attacked.uploads
    receipts = attacked.close([*(spoil(victim) for spoil, _ in HOSTILE.values()), *honest])
    clean.close(honest)
    assert_close(attacked.server.weights, clean.server.weights, 0)
    assert [r.accepted for r in receipts] == [False] * len(HOSTILE) + [True, True]
    for receipt, line, (_, reason) in zip(receipts, caplog.messages, HOSTILE.values()):
        assert reason in receipt.reason and reason in line
    assert len(caplog.messages) == len(HOSTILE)


def test_a_tampered_upload_leaves_no_trace():
    attacked, clean = Round("robwe"), Round("robwe")
    first, *honest = attacked.uploads
    attacked.close([changed(torch.neg, "fc2.weight")(first), *honest])
    clean.close(honest)
    assert attacked.server.half.flagged == {0}
    assert_close(attacked.server.weights, clean.server.weights, 0)


def test_duplicates_and_replays():
    round = Round()
    first, second, _ = round.uploads
    receipts = round.close([first, replace(second, client=0), replace(first, client=1)])
    reasons = [receipt.reason for receipt in receipts if not receipt.accepted]
    assert reasons == ["is the client's second in this round", "repeats an earlier upload"]
    assert not any(r.accepted for r in round.close([first, replace(first, round=1)]))


def test_a_round_with_no_good_upload_keeps_the_model():
    round = Round("robwe")
    round.close(map(changed(spoilt(torch.nan)), round.uploads))
    assert round.server.round == 1
    assert_close(round.server.weights, round.sent.weights, 0)


def test_a_false_sample_count_is_capped():
    def share_of_the_liar(**screening):
        round = Round(**screening)
        liar, *honest = round.uploads
        idle = [replace(upload, weights=round.sent.weights) for upload in honest]
        round.close([replace(liar, samples=10**9), *idle])
        moved = [w[NAME] - round.sent.weights[NAME] for w in (round.server.weights, liar.weights)]
        return float(moved[0].norm() / moved[1].norm())

    assert share_of_the_liar(max_samples_ratio=1e9) == pytest.approx(1, abs=1e-3)
    assert share_of_the_liar() == pytest.approx(10 / 12, abs=1e-3)


@pytest.mark.parametrize("clip", [None, 0.5])
def test_clipping_bounds_a_boosted_update(clip):
    round = Round(clip=clip)
    (receipt,) = round.close([changed(lambda t: t * 5)(round.uploads[0])])
    moved = (round.server.weights[NAME] - round.sent.weights[NAME]).norm()
    assert receipt.accepted and ("clipped" in receipt.reason) == bool(clip)
    assert moved <= 0.5 if clip else moved > 10
