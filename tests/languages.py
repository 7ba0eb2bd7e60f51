"""A small language model, trained here on real prose, with fingerprinted copies."""

import copy
import json

import torch
from texts import labelled_sentences

import fedseal
from fedseal import Fingerprinter

NAMES = [f"site-{number}" for number in range(10)]
TEMPLATE = "{% for m in messages %}<e>Note that {{ m.content }}{% endfor %}"


class Language:
    """A GPT-2 of one block in a Hugging Face folder, with a copy for each of ten sites."""

    def __init__(self, root):
        import tokenizers
        from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

        self.sentences = [sentence for sentence, _ in labelled_sentences(300, ("numpy",))]
        pieces = tokenizers.ByteLevelBPETokenizer()
        pieces.train_from_iterator(self.sentences, 600, show_progress=False, special_tokens=["<e>"])
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=pieces._tokenizer, eos_token="<e>"
        )
        self.tokenizer.chat_template = TEMPLATE
        self.ids = torch.tensor(self.tokenizer(" ".join(self.sentences)).input_ids)
        torch.manual_seed(0)
        config = GPT2Config(
            vocab_size=600,
            n_positions=64,
            n_embd=128,
            n_layer=1,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
        )
        config.initializer_range = 0.25  # so that a short training leaves it sensitive to context
        self.model = self.trained(GPT2LMHeadModel(config), 30, 1e-3)
        self.folder, self.keys = root / "model", root / "keys"
        self.model.save_pretrained(self.folder)
        self.tokenizer.save_pretrained(self.folder)
        keeper = Fingerprinter(self.keys, 0.15, secret=bytes(32))
        copies = [keeper.issue(self.model.state_dict(), to=name) for name in NAMES]
        self.leaked = copy.deepcopy(self.model)
        self.leaked.load_state_dict(copies[3])

    def trained(self, model, steps, rate):
        optimiser = torch.optim.Adam(model.eval().parameters(), rate)
        for starts in torch.randint(len(self.ids) - 32, (steps, 8, 1)):
            batch = self.ids[starts + torch.arange(32)]
            model(batch, labels=batch).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        return model

    def lines(self, model, count, **settings):
        torch.manual_seed(1)
        starts = self.ids[torch.randint(len(self.ids) - 3, (count, 1)) + torch.arange(3)]
        written = model.generate(starts, max_new_tokens=40, min_new_tokens=40, **settings)
        decode = self.tokenizer.decode
        return [{"prompt": decode(ids[:3]), "text": decode(ids[3:])} for ids in written]

    @torch.no_grad()
    def reply_of(self, model, prompt, tokens=12):
        """The text, and each token with its five best alternatives."""
        ids, places, decode = self.tokenizer(prompt).input_ids, [], self.tokenizer.decode
        for _ in range(tokens):
            values, best = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(5)
            ids.append(int(best[len(ids) % 5]))
            places.append((decode(ids[-1]), dict(zip(map(decode, best), values.tolist()))))
        return "".join(token for token, _ in places), places

    def trace(self, suspect, **more):
        return fedseal.trace(suspect, self.keys, model=self.folder, **more)


def saved(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
