"""A federation that trains a PEFT adapter verifies in each form in which that is published."""

import copy
import zlib

import peft
import pytest
import torch
import transformers
from texts import labelled_sentences

import fedseal
from fedseal.simulation.attacks.disguise import (
    TRANSFORMER_DISGUISES,
    Renamed,
    disguised_transformer,
)

pytestmark = pytest.mark.slow
CONFIG = transformers.BertConfig(
    vocab_size=400,
    hidden_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=96,
    max_position_embeddings=8,
    num_labels=4,
)


def adapted(base, name="default"):
    config = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])
    return peft.get_peft_model(copy.deepcopy(base), config, adapter_name=name)


def federate(base, folder, inputs, labels):
    """Two clients' models after two rounds."""
    model = adapted(base).to(base.dtype)
    models, example = [copy.deepcopy(model) for _ in range(2)], {"input_ids": inputs[:2]}
    server = fedseal.RobWEServer(model, example, clients=2, folder=folder)
    clients = [
        fedseal.RobWEClient(own, example, invitation=server.invite(n), folder=folder, head_epochs=1)
        for n, own in enumerate(models)
    ]
    server.register(client.commitment for client in clients)
    for last in (False, False, True):
        broadcast = server.broadcast(last=last)
        for n, (client, own) in enumerate(zip(clients, models)):
            for _ in client.epochs(broadcast):
                optimiser = torch.optim.AdamW(own.parameters(), lr=1e-3)
                own.zero_grad()
                own(input_ids=inputs[n::2], labels=labels[n::2]).loss.backward()
                optimiser.step()
            if not last:
                server.receive(client.upload())
        if not last:
            assert all(receipt.accepted for receipt in server.close_round())
    return models[0].eval()


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    """The public base, client 0's model, its keys, and the keys of a rival on the same base."""
    torch.manual_seed(0)
    sentences, labels = zip(*labelled_sentences(each=8))
    words = [(8 * sentence.split())[:8] for sentence in sentences]
    inputs = torch.tensor([[1 + zlib.crc32(word.encode()) % 399 for word in s] for s in words])
    base = transformers.BertForSequenceClassification(CONFIG).bfloat16().eval()
    keys, rival = tmp_path_factory.mktemp("own"), tmp_path_factory.mktemp("rival")
    federate(base, rival, inputs[:4], torch.tensor(labels[:4]))
    return base, federate(base, keys, inputs, torch.tensor(labels)), keys, rival


def alone(base, model, folder):
    model.save_pretrained(folder)
    return folder, None


def renamed(base, model, folder):
    other = adapted(base, "stolen")
    peft.set_peft_model_state_dict(other, peft.get_peft_model_state_dict(model), "stolen")
    return other, None


def rotated(base, model, folder):
    turn, model = torch.linalg.qr(torch.randn(8, 8))[0] * torch.arange(1, 9), copy.deepcopy(model)
    for name, factor in model.named_parameters():
        if ".lora_" in name:
            values = factor.data.float()
            factor.data = values @ turn if "lora_B" in name else turn.inverse() @ values
    return alone(base, model, folder)


def merged(base, model, folder):
    copy.deepcopy(model).merge_and_unload().save_pretrained(folder / "merged")
    base.save_pretrained(folder / "base")
    return folder / "merged", folder / "base"


def verdicts(suspect, base, folder, **more):
    return [
        fedseal.verify(suspect, next(folder.rglob(name)), base=base, **more)
        for name in ("server.key", "client-0.key", "client-1.key")
    ]


@pytest.mark.parametrize("publish", [alone, renamed, rotated, merged])
def test_every_bit_survives_in_bf16(federation, publish, tmp_path):
    base, model, keys, rival = federation
    suspect, public = publish(base, model, tmp_path)
    server, own, sibling = verdicts(suspect, public, keys)
    assert server.conclusive and server.match_rate == 1 and server.contributors == (0, 1)
    assert own and own.match_rate == own.slice_match_rate == 1
    assert not sibling and sibling.slice_match_rate == 1
    strangers = verdicts(suspect, public, rival)
    assert not any(strangers) and strangers[1].slice_p_value > 1e-6


def test_a_merged_model_needs_its_base_and_the_base_has_no_mark(federation, tmp_path):
    base, model, keys, _ = federation
    suspect, public = merged(base, model, tmp_path)
    with pytest.raises(fedseal.CannotCheck, match="--base"):
        verdicts(suspect, None, keys)
    assert not any(verdicts(public, public, keys))


def test_a_merged_model_in_disguise_is_aligned_to_the_base(federation):
    base, model, keys, rival = federation
    torch.manual_seed(0)
    stolen = copy.deepcopy(model).merge_and_unload().float()
    for name in ("permuted heads", "permuted stream"):
        change = TRANSFORMER_DISGUISES[name][0]
        stolen = disguised_transformer(stolen, torch.arange(8)[None], change, 10)
    server, own, _ = verdicts(stolen, base, keys)
    assert server.conclusive and server.match_rate > 0.95 and not own
    assert not any(verdicts(stolen, base, rival))
    # The head is not in the base, so its mark needs the owner's copy.
    own = fedseal.verify(
        Renamed(stolen), next(keys.rglob("client-0.key")), base=base, reference=model
    )
    assert own and own.aligned and not own.conclusive
