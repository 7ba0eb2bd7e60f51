"""The two small models of tests/stored/v2/answers, and their copies behind a server."""

import json
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from support import serving
from torch import nn

STORED = Path(__file__).parent / "stored" / "v2" / "answers"


def classifier(copy=None):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8))
    if copy:
        model.load_state_dict(load_file(STORED / f"classifier-{copy}.safetensors"))
    return model


def examples():
    return torch.linspace(-2, 2, 64).view(2, 32)


@cache
def language(copy):
    from transformers import AutoTokenizer, GPT2LMHeadModel

    folder = STORED / f"language-{copy}"
    return GPT2LMHeadModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@cache
@torch.no_grad()
def written_by(copy, prompt):
    """Eight greedy tokens, each with the five best log-probabilities."""
    model, tokenizer = language(copy)
    ids, places = tokenizer(prompt).input_ids, []
    for _ in range(8):
        values, best = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(5)
        ids.append(int(best[0]))
        tokens = tokenizer.convert_ids_to_tokens(best.tolist())
        places.append({"token": tokens[0], "top_logprobs": dict(zip(tokens, values.tolist()))})
    return {"text": "".join(f" {place['token']}" for place in places), "logprobs": places}


@contextmanager
def served(copy, limit=None, coarse=False):
    """One server with both models, whose settings a test may change while it runs."""
    state = SimpleNamespace(copy=copy, limit=limit, coarse=coarse, name="served", asked=0)

    class Server(BaseHTTPRequestHandler):
        def reply(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def do_GET(self):
            self.reply(200, {"data": [{"id": state.name}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if state.limit is not None and state.asked >= state.limit:
                return self.reply(403, {})
            if "prompt" in body:
                state.asked += 1
                choice = written_by(state.copy, body["prompt"])
                choice = {"text": choice["text"]} if state.coarse else choice
                return self.reply(200, {"choices": [choice]})
            scores = classifier(state.copy)(torch.tensor(body["inputs"][0]["data"]).view(-1, 32))
            state.asked += len(scores)
            rows = scores.argmax(1) if state.coarse else scores
            output = {"name": "output", "shape": rows.shape, "data": rows.flatten().tolist()}
            return self.reply(200, {"outputs": [output]})

    with serving(Server) as state.root:
        yield state
