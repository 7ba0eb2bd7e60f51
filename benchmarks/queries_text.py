"""Traces distilgpt2 by its text. Run from the repository: python benchmarks/queries_text.py"""

import copy
import json
import math
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from query_tracing import Trial, arguments
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from texts import labelled_sentences

OPENINGS = ["The", "In", "When", "She", "After", "It was", "A new", "We", "They", "For years"]
OPENINGS += ["He", "This", "My", "Last week", "On", "One"]
LENGTH = 32


def prose(tokenizer, seed):
    sentences = [sentence for sentence, _ in labelled_sentences(100, ("numpy", "torch"), seed)]
    return torch.tensor(tokenizer(" ".join(sentences), verbose=False).input_ids[:2560]).view(-1, 64)


@torch.no_grad()
def costs(unmarked, marked, ids):
    """The rise in perplexity on real prose, and the divergence in nats a token."""
    rise = divergence = 0
    for batch in ids.split(4):
        ours, theirs = (model(batch[:, :-1]).logits.log_softmax(2) for model in (unmarked, marked))
        rise += float((ours - theirs).gather(2, batch[:, 1:, None]).sum())
        divergence += float((ours.exp() * (ours - theirs)).sum())
    tokens = ids[:, 1:].numel()
    return {"perplexity": round(math.expm1(rise / tokens), 4), "kl": round(divergence / tokens, 4)}


def tuned(model, ids):
    model = copy.deepcopy(model)
    model.get_input_embeddings().requires_grad_(False)
    optimiser = torch.optim.AdamW(model.parameters(), 5e-5)
    for batch in ids.split(2):
        model(batch, labels=batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model


@torch.no_grad()
def written(model, tokenizer, tokens, temperature, top_p=1.0, logprobs=0):
    """Lines of a .jsonl suspect. The stated settings are left out, as a thief's server would."""
    count = tokens // LENGTH
    words = torch.randint(1000, 5000, (count,)).tolist()
    prompts = [OPENINGS[n % len(OPENINGS)] + tokenizer.decode(word) for n, word in enumerate(words)]
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    places = (batch.attention_mask.cumsum(1) - 1).clamp_min(0)
    output = model(**batch, position_ids=places, logits_to_keep=1)
    mask, steps = batch.attention_mask, []
    for _ in range(LENGTH):
        logits = output.logits[:, -1]
        logits[:, tokenizer.eos_token_id] = -1e4
        chances, places = (logits / max(temperature, 1e-4)).softmax(1).topk(2000)
        chances *= chances.cumsum(1) - chances < top_p
        chosen = places.gather(1, chances.multinomial(1))
        steps.append((chosen[:, 0], *logits.log_softmax(1).topk(logprobs)))
        place, mask = mask.sum(1, True), torch.cat([mask, torch.ones_like(chosen)], 1)
        past = output.past_key_values
        output = model(chosen, past_key_values=past, attention_mask=mask, position_ids=place)
    for row, prompt in enumerate(prompts):
        line = {"prompt": prompt, "text": tokenizer.decode([step[0][row] for step in steps])}
        line["logprobs"] = [
            {
                "token": tokenizer.decode(chosen[row]),
                "top_logprobs": dict(zip(map(tokenizer.decode, best[row]), values[row].tolist())),
            }
            for chosen, values, best in steps
            if logprobs
        ]
        yield json.dumps(line) + "\n"


def main():
    options = arguments(__doc__, tokens=4096)
    patterns = ["*.json", "*.txt", "model.safetensors"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=patterns)
    tokenizer = AutoTokenizer.from_pretrained(
        folder, padding_side="left", pad_token="<|endoftext|>"
    )
    unmarked = AutoModelForCausalLM.from_pretrained(folder)
    for seed in options.seeds:
        run(Trial("distilgpt2", unmarked.state_dict(), seed, options), unmarked, tokenizer, folder)


def run(trial, unmarked, tokenizer, folder):
    torch.manual_seed(trial.seed)
    marked, ids = copy.deepcopy(unmarked), prose(tokenizer, trial.seed)
    marked.load_state_dict(trial.copy(0))
    if trial.wants("cost"):
        trial.record(case="cost", **costs(unmarked, marked, ids))
    sampled = {"temperature": 0.8, "top_p": 0.95}

    def unrelated():
        other = snapshot_download(
            "openai-community/gpt2", allow_patterns=["*.json", "model.safetensors"]
        )
        return AutoModelForCausalLM.from_pretrained(other)

    cases = {
        "sampled": (lambda: marked, 1, trial.options.tokens, sampled),
        "log-probabilities": (lambda: marked, 1, 200, sampled | {"logprobs": 5}),
        "control: unmarked": (lambda: unmarked, 0, 512, sampled),
        "control: tuned": (lambda: tuned(unmarked, ids[16:20]), 0, 200, sampled | {"logprobs": 5}),
        "control: unrelated": (unrelated, 0, 200, sampled | {"logprobs": 5}),
    }
    for case, (model, leakers, tokens, settings) in cases.items():
        if trial.wants(case):
            with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
                file.writelines(written(model(), tokenizer, tokens, **settings))
                file.flush()
                trial.trace(case, file.name, leakers, model=folder)


if __name__ == "__main__":
    main()
