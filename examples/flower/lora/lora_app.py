"""A stock Flower app that tunes MiniLM with LoRA. One line on each side adds fingerprints."""

from pathlib import Path

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from texts import labelled_sentences
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from fedseal.flower import FingerprintStrategy, add_identity

BASE = "sentence-transformers/all-MiniLM-L6-v2"
client = ClientApp()
add_identity(client)
server = ServerApp()


def base_model():
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=4)


def with_lora(model):
    return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))


def adapter_of(model):
    return ArrayRecord(get_peft_model_state_dict(model, save_embedding_layers=False))


@client.train()
def train(message, context):
    model, tokenizer = with_lora(base_model()).train(), AutoTokenizer.from_pretrained(BASE)
    set_peft_model_state_dict(model, message.content["arrays"].to_torch_state_dict())
    nodes, count = context.run_config["nodes"], context.run_config["sentences"]
    rows = labelled_sentences(nodes * count // 4)[context.node_config["partition-id"] :: nodes]
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)
    for start in range(0, len(rows), 16):
        texts, labels = zip(*rows[start : start + 16])
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
        loss = model(**inputs, labels=torch.tensor(labels)).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    metrics = MetricRecord({"num-examples": len(rows), "loss": loss.item()})
    reply = RecordDict({"arrays": adapter_of(model), "metrics": metrics})
    home = Path(context.node_config["fedseal-dir"])
    model.merge_and_unload().bfloat16().save_pretrained(home / "merged")  # what could leak
    return Message(reply, reply_to=message)


@server.main()
def main(grid, context):
    config, base = context.run_config, base_model()
    folder = Path(config["folder"])
    base.save_pretrained(folder / "base")
    strategy = FedAvg(
        fraction_evaluate=0, min_available_nodes=config["nodes"], min_train_nodes=config["nodes"]
    )
    names = dict(pair.split(":") for pair in config["names"].split(",") if pair)
    strategy = FingerprintStrategy(strategy, folder=folder / "keys", names=names)
    strategy.start(grid, adapter_of(with_lora(base)), num_rounds=config["rounds"])
