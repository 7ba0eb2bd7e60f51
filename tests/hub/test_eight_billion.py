"""A model with Llama 3 8B's shapes, whose values are computed only where they are read."""

import io
import json
import math
from bisect import bisect_right
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fedseal.fingerprints.history import History, RecordedModel
from fedseal.fingerprints.hub.by_repository import Downloads, trace_repository
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.offsets import noise
from fedseal.formats.lazy_weights import LazyTensor, LazyWeights
from fedseal.suspects.hub.repository import open_repository

LAYER = {
    **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (4096, 4096)),
    **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (1024, 4096)),
    **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (14336, 4096)),
    "mlp.down_proj": (4096, 14336),
}
SHAPES = {
    **dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (128256, 4096)),
    **{f"model.layers.{n}.{name}.weight": s for n in range(32) for name, s in LAYER.items()},
}
STRENGTH = 0.018
MARKING = Marking("0" * 64, dict.fromkeys(SHAPES, STRENGTH), {}, frozenset(SHAPES))
SECRETS = {f"member-{number}": bytes([number]) * 32 for number in range(10)}


def values(share, name, start, stop):
    """With this share of member-3's offset."""
    unmarked = (noise(bytes(32), "weights", name, stop - start, start) / 50).bfloat16()
    offset = noise(SECRETS["member-3"], MARKING.id, name, stop - start, start)
    return (unmarked * (1 + share * STRENGTH * offset)).bfloat16()


class Shard(io.IOBase):
    """As much of a path, and of the file that it opens, as the server uses."""

    def __init__(self, names, share):
        self.names, self.share, self.starts, header = names, share, [0], {}
        for name in names:
            self.starts.append(self.starts[-1] + 2 * math.prod(SHAPES[name]))
            header[name] = {
                "dtype": "BF16",
                "shape": SHAPES[name],
                "data_offsets": self.starts[-2:],
            }
        text = json.dumps(header).encode().ljust(1 << 15)
        self.header = len(text).to_bytes(8, "little") + text

    def stat(self):
        return SimpleNamespace(st_size=len(self.header) + self.starts[-1])

    def open(self, mode):
        return self

    def close(self):
        pass

    def seek(self, position):
        self.position = position

    def tell(self):
        return self.position

    def read(self, length):
        position, self.position = self.position, self.position + length
        if position < len(self.header):
            return self.header[position : position + length]
        place = bisect_right(self.starts, position - len(self.header)) - 1
        start = (position - len(self.header) - self.starts[place]) // 2
        content = values(self.share, self.names[place], start, start + length // 2)
        return content.view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize(("share", "named"), [(1, ("member-3",)), (0, ())])
def test_eight_billion_weights_are_screened_from_under_50_mb(hub, tmp_path, share, named):
    assert sum(map(math.prod, SHAPES.values())) > 8e9
    shards = {f"model-{n}.safetensors": Shard(list(SHAPES)[n::4], share) for n in range(4)}
    index = {name: file for file, shard in shards.items() for name in shard.names}
    (file := tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": index})
    )
    commit = hub.publish("a/b", file)
    hub.repositories["a/b"].commits[commit] |= shards
    unmarked = LazyWeights(
        {
            n: LazyTensor.from_ranges(s, partial(values, 0, n), torch.bfloat16)
            for n, s in SHAPES.items()
        }
    )
    model = RecordedModel(unmarked, MARKING, SECRETS, dict.fromkeys(SECRETS, 1))
    history = History((model,), screening_seed=bytes(32))
    found = trace_repository(open_repository("hf://a/b"), history, Downloads(None, most_bytes=0))
    assert found.recipients == named and found.conclusive == bool(named)
    assert hub.bytes_served < 10e6 and len(hub.requests) < 2 * 150  # each is redirected once
