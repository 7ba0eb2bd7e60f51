"""Against a model that lacks the key, a p-value is no smaller than chance allows."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import binom
from support import ROBWE, key, model_of, run, sample

import fedseal
from fedseal.models.architectures import CNN, MLP
from fedseal.registry.keys import Secrets, load_key
from fedseal.simulation.attacks.disguise import disguised
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.statistics import THRESHOLD, Tally
from fedseal.suspects.opening import open_suspect
from fedseal.verification.examination import Examination


def test_p_values_are_exact():
    assert Tally(100, 100, 0.5).p_value == pytest.approx(0.5**100, rel=1e-9, abs=0)
    assert Tally(2, 3, 0.1).p_value == pytest.approx(3 * 0.01 * 0.9 + 0.001)
    assert Tally(0, 64, 0.1).p_value == 1


def strangers(own, field, count):
    """Keys like this one, with secrets that no model was made with."""
    record = getattr(own, field)
    for number in range(count):
        secret = Secrets(None, 99).of(number)
        fresh = type(record)(secret=secret, **record.plain(without={"secret"}))
        yield own.model_copy(update={field: fresh})


def assert_calibrated(findings, trials, chance):
    """`findings` has a row for each key. Rows are independent, and a row's entries need not be."""
    p_values = np.array([[found.p_value for found in row] for row in findings])
    assert p_values.min() > THRESHOLD
    attainable = binom.sf(np.arange(trials), trials, chance)
    for level in (0.5, 0.1, 0.01, 0.001):
        expected = attainable[attainable <= level].max()
        slack = 3 * math.sqrt(expected / len(findings))
        assert expected - slack <= (p_values <= level).mean() <= expected + slack


@pytest.mark.slow
def test_ten_thousand_pairs_of_a_key_and_weights_that_lack_it(robwe, tmp_path):
    torch.manual_seed(0)
    run(tmp_path, {"seed": 1, "federation.rounds": 1}, base=ROBWE)
    siblings, other_run = (
        [RunDirectory(folder).personalised(client)[0] for client in range(1, 9)]
        for folder in (robwe, tmp_path)
    )
    untrained = [CNN((1, 28, 28), 10, 16).state_dict() for _ in range(4)]
    constant = [{n: torch.full_like(t, v) for n, t in untrained[0].items()} for v in (0, 1)]
    reference, sibling = model_of(robwe), model_of(robwe)
    plain = [open_suspect(w) for w in (*siblings, *other_run, *untrained, *constant)]
    to_align = [other_run[0], untrained[0], constant[1]]
    for weights in siblings[:4]:
        sibling.load_state_dict(weights)
        to_align.append(disguised(sibling, sample()[0][:2], "fc3", 10))
    examinations = [Examination(suspect, None, None) for suspect in plain]
    examinations += [Examination(open_suspect(w), open_suspect(reference), None) for w in to_align]

    own = load_key(key(robwe))
    findings = [
        [e.count(k.decisive_proof()) for e in examinations] for k in strangers(own, "mark", 400)
    ]
    assert sum(map(len, findings)) > 10_000
    assert any(found.aligned for row in findings for found in row)
    assert_calibrated(findings, 100, 0.5)
    # The reference carries this key, and aligning to it must not pass the mark on.
    assert (
        min(examination.count(own.decisive_proof()).p_value for examination in examinations) > 1e-3
    )


@pytest.mark.slow
def test_challenges_put_to_models_that_lack_them(sanitizer):
    torch.manual_seed(0)
    models = [model_of(sanitizer), model_of(sanitizer, "models/undefended.safetensors")]
    models += [MLP((1, 28, 28), 10, 32), lambda images: [3] * len(images)]
    examinations = [Examination(open_suspect(model), None, None) for model in models]
    keys = strangers(load_key(key(sanitizer)), "challenge", 400)
    assert_calibrated([[e.count(k.decisive_proof()) for e in examinations] for k in keys], 64, 0.1)


def test_a_constant_model_passes_the_published_rule_and_not_the_challenge(sanitizer):
    row = next(c for c in range(4) if load_key(key(sanitizer, c)).trigger)
    target = load_key(key(sanitizer, row)).trigger.target
    verdict = fedseal.verify(lambda images: [target] * len(images), key(sanitizer, row))
    assert verdict.wdr == verdict.wdr_bare == 1 and not verdict
