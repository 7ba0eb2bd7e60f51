"""A disguise keeps a model's answers and erases its evidence, and undoing it brings that back."""

from collections import Counter
from functools import cache

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import fedseal
from fedseal.formats.lazy_weights import LazyTensor, LazyWeights
from fedseal.models.architectures import CNN, MLP, ResNet18
from fedseal.models.copying import copy_model
from fedseal.models.weights import load_weights, predict, weights_of
from fedseal.simulation.attacks.disguise import (
    TRANSFORMER_DISGUISES,
    Renamed,
    disguised,
    disguised_transformer,
)
from fedseal.suspects.alignment import undisguised
from fedseal.watermarks.placement import common_mark

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 400, "bos_token_id": 1, "eos_token_id": 2}
WIDE = {"intermediate_size": 96}
BUILD = {
    "bert": lambda: transformers.BertForSequenceClassification(
        transformers.BertConfig(max_position_embeddings=16, **TEXT, **WIDE)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=16, **TEXT)),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_key_value_heads=2, tie_word_embeddings=True, **TEXT, **WIDE)
    ),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, patch_size=4, num_channels=3, **SIZES, **WIDE)
    ),
    "mlp": lambda: MLP((3, 16, 16), 10, 64),
    "cnn": lambda: CNN((3, 16, 16), 2, 16),
    "resnet": lambda: ResNet18((3, 16, 16), 10, 4),
}
LAST_LAYERS = {"mlp": "fc6", "cnn": "fc3", "resnet": "fc"}
STREAMS = dict.fromkeys(("bert", "gpt2", "vit"), "permuted stream") | {"llama": "rotated stream"}
CASES = [(kind, name) for kind in STREAMS for name in ("permuted heads", "mixed heads")]
CASES += [*STREAMS.items(), *((kind, "permutation") for kind in LAST_LAYERS)]
WORDS = {
    "permutation": "permuted units",
    "permuted heads": "permuted units",
    "mixed heads": "mixed attention heads",
    "permuted stream": "permuted units",
    "rotated stream": "rotated residual stream",
}


@cache
def model_of(kind, seed=0):
    torch.manual_seed(seed)
    model = BUILD[kind]().eval()
    for tensor in model.parameters():  # gains of one and tiny weights would hide mistakes
        tensor.data += (0.2 if tensor.ndim == 1 else 0.05) * torch.randn_like(tensor)
    return model


def inputs_of(kind):
    random = torch.Generator().manual_seed(1)
    if kind in ("bert", "gpt2", "llama"):
        return torch.randint(3, 256, (3, 8), generator=random)
    return torch.rand(3, 3, 16, 16, generator=random)


def with_weights(model, weights):
    model = copy_model(model)
    load_weights(model, weights)
    return model


def disguise(kind, model, *names):
    for name in names:
        if name == "permutation":
            model = disguised(model, inputs_of(kind), LAST_LAYERS[kind], 10)
        else:
            change, strengths = TRANSFORMER_DISGUISES[name]
            model = disguised_transformer(model, inputs_of(kind), change, max(strengths))
    return model


def all_at_once(kind, model):
    names = ["permuted heads", "mixed heads", STREAMS[kind]] if kind in STREAMS else ["permutation"]
    return Renamed(disguise(kind, model, *names))


def noisy(weights, strength):
    return {
        name: tensor + strength * tensor.std() * torch.randn_like(tensor)
        for name, tensor in weights.items()
        if tensor.ndim > 1
    }


def likeness(found, copy, original):
    """The cosine between a tensor's difference from the original and the copy's offset."""
    first, second = (found - original).flatten(), (copy - original).flatten()
    return float(torch.cosine_similarity(first, second, 0))


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_each_disguise_hides_an_offset_and_undoing_it_shows_the_offset_again(kind, name):
    model = model_of(kind)
    torch.manual_seed(0)
    original = weights_of(model)
    copy = noisy(original, 0.05)
    honest = with_weights(model, copy)
    stolen = disguise(kind, honest, name)
    answers = [predict(one, [inputs_of(kind)]) for one in (stolen, honest)]
    torch.testing.assert_close(*answers, atol=1e-3, rtol=1e-3)
    found = weights_of(stolen)
    changed = [n for n in copy if not torch.equal(found[n], copy[n]) and copy[n].numel() > 1000]
    assert len(changed) >= 2
    assert max(likeness(found[n], copy[n], original[n]) for n in changed) < 0.2
    alignment = undisguised(found, original)
    assert WORDS[name] in alignment.undone and not alignment.problem
    assert min(likeness(alignment.weights[n], copy[n], original[n]) for n in changed) > 0.4


@pytest.mark.parametrize("kind", BUILD)
def test_a_leaker_is_named_through_every_disguise_at_once(kind, tmp_path):
    model = model_of(kind)
    torch.manual_seed(0)
    fingerprints = fedseal.Fingerprinter(tmp_path, strength=0.05)
    copies = {name: fingerprints.issue(weights_of(model), to=name) for name in ("north", "south")}
    stolen = all_at_once(kind, with_weights(model, copies["south"]))
    assert fedseal.trace(stolen.state_dict(), tmp_path).recipients == ("south",)


@pytest.mark.parametrize("kind", BUILD)
def test_an_unrelated_model_is_not_aligned(kind):
    stranger, own = model_of(kind, seed=1), weights_of(model_of(kind))
    for suspect in (stranger, Renamed(stranger)):
        alignment = undisguised(suspect.state_dict(), own)
        assert not alignment.weights and not alignment.undone
        assert "No layer" in alignment.problem and set(alignment.unmatched) <= set(own)


@pytest.mark.parametrize("kind", ["llama", "mlp"])
def test_aligning_the_unmarked_original_does_not_copy_the_mark_into_it(kind):
    """The hardest innocent: it differs from the reference by nothing but the mark."""
    model = model_of(kind)
    torch.manual_seed(0)
    marked = weights_of(model)
    small = {n: tuple(t.shape) for n, t in marked.items() if 1000 < t.numel() < 20_000}
    slices = [
        one
        for name, shape in small.items()
        for one in common_mark(
            bytes(32), {name: shape}, marked[name].numel() // 400, 20, 0.5
        ).slices
    ]
    for one in slices:
        one.project_in_place(marked)
    trials = 20 * len(slices)

    def matches(suspect):
        weights = dict(undisguised(all_at_once(kind, suspect).state_dict(), marked).weights)
        return sum(one.matches(weights) for one in slices)

    assert matches(with_weights(model, marked)) > 0.95 * trials
    assert abs(matches(model) - trials / 2) < 2 * trials**0.5  # four standard deviations


@pytest.mark.parametrize("kind", ["bert", "resnet"])
def test_a_model_without_a_disguise_is_returned_as_it_is(kind):
    torch.manual_seed(0)
    original = weights_of(model_of(kind))
    copy = noisy(original, 0.1)
    thefts = [
        {name: tensor.bfloat16() for name, tensor in copy.items()},
        {name: tensor * (tensor.abs() > tensor.abs().median()) for name, tensor in copy.items()},
        noisy(copy, 1),
    ]
    for theft in thefts:
        alignment = undisguised(theft, original)
        assert not alignment.undone and len(alignment.weights) >= len(theft) - 1
        assert all(torch.equal(tensor, theft[name]) for name, tensor in alignment.weights.items())


def test_without_a_disguise_each_large_matrix_is_read_once():
    original, reads = weights_of(model_of("bert")), Counter()

    def entry(name, tensor):
        return LazyTensor(tuple(tensor.shape), lambda: reads.update([name]) or tensor)

    copy = original | noisy(original, 0.02)
    assert not undisguised(LazyWeights({n: entry(n, t) for n, t in copy.items()}), original).undone
    assert {reads[name] for name, tensor in original.items() if tensor.numel() > 1000} == {1}


def test_upper_layers_are_aligned_without_the_embedding_that_anchors_them():
    model = model_of("bert")
    torch.manual_seed(0)
    original = {name: t for name, t in weights_of(model).items() if "encoder" in name}
    copy = noisy(original, 0.03)
    stolen = disguise("bert", with_weights(model, copy), "permuted heads", "permuted stream")
    found = undisguised(weights_of(stolen, original), original).weights
    assert min(likeness(found[name], copy[name], original[name]) for name in copy) > 0.9


def test_a_new_head_is_reported_and_dummy_units_are_dropped():
    original = weights_of(model_of("mlp"))
    padded = original | {
        "fc1.weight": torch.cat([torch.randn(9, 768), original["fc1.weight"]]),
        "fc1.bias": torch.cat([torch.randn(9), original["fc1.bias"]]),
        "fc2.weight": torch.cat([torch.zeros(32, 9), original["fc2.weight"]], 1),
        "fc6.weight": torch.randn(3, 32),
        "fc6.bias": torch.zeros(3),
    }
    alignment = undisguised(padded, original)
    assert alignment.undone == ("added or removed units",)
    assert alignment.unmatched == ("fc6.weight", "fc6.bias")
    assert all(torch.equal(tensor, original[name]) for name, tensor in alignment.weights.items())


SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 40]), max_size=3).map(tuple)
VALUES = st.sampled_from([torch.zeros, torch.ones, torch.randn, lambda s: 1e30 * torch.randn(s)])
TENSORS = st.builds(lambda make, shape: make(shape), VALUES, SHAPES)
MODELS = st.dictionaries(st.sampled_from("abc"), TENSORS)


@settings(max_examples=60)
@given(MODELS, MODELS, st.booleans())
def test_any_two_mappings_give_an_answer(suspect, reference, is_related):
    if is_related:
        suspect = suspect | {n: 2 * t.flip(0) for n, t in reference.items() if t.ndim}
    alignment = undisguised(suspect, reference)
    assert {*alignment.weights, *alignment.unmatched} == set(reference)
    for name, tensor in alignment.weights.items():
        assert tensor.shape == reference[name].shape and tensor.isfinite().all()


def test_a_disguise_that_does_not_suit_the_model_is_refused():
    with pytest.raises(fedseal.FedsealError, match="RMSNorm"):
        disguise("bert", model_of("bert"), "rotated stream")
    with pytest.raises(fedseal.FedsealError, match="no attention"):
        disguise("mlp", model_of("mlp"), "permuted heads")
