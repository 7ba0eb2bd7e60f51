"""Permuted and rescaled units erase a mark in weights, and the owner's copy brings it back."""

import pytest
import torch
from support import key, model_of, run

import fedseal
from fedseal.registry.keys import load_key
from fedseal.simulation.attacks.context import AttackContext
from fedseal.simulation.attacks.disguise import disguised
from fedseal.simulation.attacks.pruning import by_magnitude, by_unit
from fedseal.simulation.attacks.retraining import for_rounds
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.setup import UserInputs, build_setup

pytestmark = pytest.mark.slow
MODELS = {
    "mlp": {"model": {"name": "mlp", "width": 256}},
    "cnn": {"model.width": 16},
    "marked scales": {
        "model": {"width": 32, "head": ["conv1", "bn1", "conv2", "bn2"]},
        "robwe.layers": ["bn1", "bn2"],
    },
    "resnet": {"model": {"name": "resnet18", "width": 8}, "data.size": [16, 16]},
}
BEFORE = {
    "untouched": lambda context: context.model,
    "pruned": lambda context: by_magnitude(context, 0.5).model,
    "fine-tuned": lambda context: for_rounds(context, 2).model,
}


@pytest.fixture(scope="module", params=MODELS)
def contexts(request, tmp_path_factory):
    """Client 0's model, and client 1's, each with client 0's key."""
    folder = tmp_path_factory.mktemp("disguise")
    run(folder, MODELS[request.param], {"federation.clients": 2, "data.max_per_client": 100})
    setup = build_setup(RunDirectory(folder).experiment(), UserInputs())
    models = [model_of(folder, fedseal.export(folder, c, folder / "m.safetensors")) for c in (0, 1)]
    data, own = setup.shares[0], load_key(key(folder))
    return [AttackContext(model, setup.recipe, data, data, [], own) for model in models]


def disguise(context, model):
    return disguised(model, context.recipe.example, context.recipe.layout.last_layer, 10)


@pytest.mark.parametrize("alter", BEFORE.values(), ids=BEFORE)
def test_the_reference_undoes_the_disguise(contexts, alter):
    torch.manual_seed(0)
    victim, sibling = contexts
    altered, images = alter(victim).eval(), victim.data.inputs()
    stolen = disguise(victim, altered)
    torch.testing.assert_close(stolen(images), altered(images), atol=1e-3, rtol=1e-3)
    assert not fedseal.verify(stolen, victim.key)
    verdict = fedseal.verify(stolen, victim.key, reference=victim.model)
    assert verdict and verdict.aligned and verdict.slice_match_rate > 0.8
    innocent = disguise(sibling, alter(sibling))
    assert not fedseal.verify(innocent, victim.key, reference=victim.model)


def test_units_that_were_cut_away(contexts):
    victim, _ = contexts
    stolen = by_unit(victim, 0.1).model
    with pytest.raises(fedseal.CannotCheck, match="reference"):
        fedseal.verify(stolen, victim.key)
    assert fedseal.verify(stolen, victim.key, reference=victim.model).match_rate > 0.8


def test_a_verdict_says_when_the_reference_was_of_no_use(contexts):
    victim, _ = contexts
    torch.manual_seed(0)
    stranger = {n: torch.randn(t.shape) for n, t in victim.model.state_dict().items()}
    verdict = fedseal.verify(stranger, victim.key, reference=victim.model)
    assert not verdict and not verdict.aligned and "do not match the reference" in str(verdict)
