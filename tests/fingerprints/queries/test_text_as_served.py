"""Text from a model as thieves serve it: rounded, under a prompt or a penalty, or as reasoning."""

import copy

import pytest
import torch
import transformers
from languages import NAMES, Language, saved

import fedseal
from fedseal import CannotCheck, Fingerprinter
from fedseal.fingerprints.queries import architecture, linear_layers, moved_model
from fedseal.fingerprints.queries.architecture import Architecture
from fedseal.fingerprints.queries.sampling_fit import SamplingFit, penalised
from fedseal.fingerprints.queries.tokens import passages_of
from fedseal.suspects.text import Completion

pytestmark = pytest.mark.slow
LEAKER = NAMES[3]


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return Language(tmp_path_factory.mktemp("language"))


def faint_copy(language, keys, model=None):
    keeper, leaked = (
        Fingerprinter(keys, 0.02, secret=bytes(32)),
        copy.deepcopy(model or language.model),
    )
    copies = [keeper.issue(leaked.state_dict(), to=name) for name in NAMES]
    leaked.load_state_dict(copies[3])
    return leaked


@torch.no_grad()
def rounded(model, bits=5):
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if ".h." in name and weight.ndim == 2:
            step = weight.abs().amax(1, True) / 2 ** (bits - 1)
            weight.copy_((weight / step).round() * step)
    return model


@torch.no_grad()
def scored_lines(language, model, count, penalty=1.0):
    """Prose with the model's 20 best log-probabilities at each token."""
    tokenizer, lines = language.tokenizer, []
    for sentence in language.sentences[:count]:
        prompt, ids = tokenizer("Note").input_ids, tokenizer(f" {sentence}").input_ids[:24]
        whole = torch.tensor([prompt + ids])
        is_repeat = torch.nn.functional.one_hot(whole[0], 600).cumsum(0) > 0
        logits = penalised(model(whole).logits[0].float(), is_repeat, penalty)[-len(ids) - 1 : -1]
        listed = [
            {
                "token": tokenizer.decode(token),
                "top_logprobs": dict(zip(map(tokenizer.decode, best), values.tolist())),
            }
            for token, values, best in zip(ids, *logits.log_softmax(1).topk(20))
        ]
        text = tokenizer.decode(ids)
        lines.append({"prompt": "Note", "text": text, "logprobs": listed, "chat": False})
    return lines


def traced(language, keys, lines, model=None):
    return fedseal.trace(saved(keys / "text.jsonl", lines), keys, model=model or language.folder)


def test_a_rounded_copy_s_score_grows_with_the_text(language, tmp_path):
    lines = scored_lines(language, rounded(faint_copy(language, tmp_path)), 40)
    few, many = (traced(language, tmp_path, some) for some in (lines[:10], lines))
    assert many.recipients == (LEAKER,) and many.scores[LEAKER] > 1.4 * few.scores[LEAKER]
    assert not traced(language, tmp_path, scored_lines(language, rounded(language.model), 40))


def test_a_penalty_in_the_log_probabilities_costs_little(language, tmp_path):
    leaked = faint_copy(language, tmp_path)
    plain, found = (
        traced(language, tmp_path, scored_lines(language, leaked, 20, penalty=penalty))
        for penalty in (1.0, 1.3)
    )
    assert found.recipients == (LEAKER,) and found.scores[LEAKER] > 0.85 * plain.scores[LEAKER]


@pytest.mark.parametrize("penalty", [1.0, 1.1, 1.3])
def test_a_penalty_is_found_from_greedy_text_alone(penalty):
    torch.manual_seed(0)
    logits, is_repeat = 15 + 3 * torch.randn(600, 100), torch.rand(600, 100) < 0.3
    theirs = penalised(logits + 0.2 * torch.randn_like(logits), is_repeat, penalty)
    fit = SamplingFit()
    fit.slopes(logits, theirs.argmax(1), is_repeat)
    assert fit.penalty.size == penalty and 0.08 < fit.temperature < 0.3


def test_a_prompt_of_the_server_s_own_is_reported(language, tmp_path):
    own = len(language.tokenizer("<e>Note that arrays").input_ids)
    line = {"prompt": "arrays", "text": " are sorted", "chat": True}
    for added, is_reported in ((0, False), (1, False), (25, True)):
        found = language.trace(saved(tmp_path / "a.jsonl", [line | {"prompt_tokens": own + added}]))
        assert (f"read {added} tokens more" in str(found)) == is_reported


def test_reasoning_is_read_as_text(language, tmp_path):
    lines = language.lines(language.leaked, 10, do_sample=True)
    lines = [line | {"text": line["text"].strip(), "chat": False} for line in lines]
    as_reasoning = [line | {"text": "", "reasoning": line["text"]} for line in lines]
    expected = language.trace(saved(tmp_path / "text.jsonl", lines)).scores
    assert language.trace(saved(tmp_path / "reasoning.jsonl", as_reasoning)).scores == expected


@pytest.mark.parametrize("template_opens", ["", "<think>\n"])
@pytest.mark.parametrize("is_listed", [False, True])
def test_the_token_that_opens_reasoning_is_put_back_once(language, template_opens, is_listed):
    tokenizer = copy.deepcopy(language.tokenizer)
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template += template_opens + "{{ '' }}"
    written = ["the", " array"] if template_opens else ["<think>", "\n", "the", " array"]
    listed = tuple((token, {}) for token in written if is_listed)
    reply = Completion("Why?", "", chat=True, logprobs=listed, reasoning="the array")
    (passage,) = passages_of(reply, tokenizer, True, 64)
    assert tokenizer.decode(passage.ids) == "<e>Note that Why?<think>\nthe array"


def test_empty_replies_do_not_stand_in_the_way_of_the_next_trace(language):
    with pytest.raises(CannotCheck, match="wrote no text"):
        language.trace(lambda prompt: "", queries=12)
    assert not list(language.keys.glob("answers/*.unfinished"))


def test_an_uploader_is_not_blamed_for_a_later_model_s_text(language, tmp_path):
    keeper, later = Fingerprinter(tmp_path, 0.02, secret=bytes(32)), copy.deepcopy(language.model)
    copies = [keeper.issue(language.model.state_dict(), to=name) for name in NAMES[:3]]
    later.load_state_dict({name: sum(c[name] for c in copies) / 3 for name in copies[0]})
    keeper.remember(later.state_dict())
    for served in (later, rounded(later, 7)):
        assert not traced(language, tmp_path, scored_lines(language, served, 30))


def llama(language, folder):
    config = transformers.LlamaConfig(
        vocab_size=600, hidden_size=64, intermediate_size=128, num_hidden_layers=2
    )
    config.num_attention_heads = config.num_key_value_heads = 4
    config.head_dim, config.initializer_range = 16, 0.1
    model = transformers.LlamaForCausalLM(config).bfloat16().eval()
    model.save_pretrained(folder)
    language.tokenizer.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_layer_by_layer_gives_the_scores_of_the_plain_way(language, tmp_path, monkeypatch, family):
    torch.manual_seed(0)
    folder = language.folder if family == "gpt2" else tmp_path / "model"
    model = language.model if family == "gpt2" else llama(language, folder)
    keys = tmp_path / "keys"
    lines = scored_lines(language, faint_copy(language, keys, model).float(), 24)
    plain = traced(language, keys, lines, folder)
    monkeypatch.setattr(architecture, "is_large", lambda _: True)
    monkeypatch.setattr(linear_layers, "_VALUES_AT_ONCE", 5000)
    by_layers = traced(language, keys, lines, folder)
    assert by_layers.recipients == plain.recipients == (LEAKER,)
    assert by_layers.scores[LEAKER] == pytest.approx(plain.scores[LEAKER], rel=0.25)
    monkeypatch.setattr(moved_model, "_MOST_GRADIENTS_KEPT", 0)
    assert traced(language, keys, lines, folder).scores == pytest.approx(by_layers.scores)


def test_each_adapted_layer_has_the_scale_that_peft_gives_it(language, tmp_path):
    import peft

    config = peft.LoraConfig(
        r=4,
        target_modules=["c_attn", "c_fc"],
        rank_pattern={"c_fc": 2},
        alpha_pattern={"attn.c_attn": 3},
        fan_in_fan_out=True,
        init_lora_weights=False,
    )
    tuned = peft.get_peft_model(copy.deepcopy(language.model), config).eval()
    tuned.save_pretrained(tmp_path)
    adapter = peft.get_peft_model_state_dict(tuned)
    module = Architecture(tmp_path, language.folder, adapter).module
    module.load_state_dict(
        {n.removeprefix("base_model.model."): t for n, t in adapter.items()}, False
    )
    ids = language.ids[None, :20]
    assert torch.allclose(module(ids).logits, tuned(ids).logits, atol=1e-4)
