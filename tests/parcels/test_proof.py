"""Real leaks of copies from parcels, and recipients who try to escape."""

import json
from types import SimpleNamespace

import pytest
import torch
from gguf_support import llama, write_gguf
from parcel_support import Parties, commit_to, edited
from release_support import weights
from safetensors.torch import load_file
from support import ROOT, cli, sample
from torch import nn
from torch.nn import functional as F

import fedseal
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.parcels.protocol import BLOCKS
from fedseal.parcels.secret_file import Secret
from fedseal.registry.commitments import Commitment
from fedseal.registry.keys import load_key
from fedseal.registry.registry import Registry
from fedseal.simulation.attacks.rounding import rounded

NAMES = ("north", "south", "west")


def trained(state, rows, rate):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    if state:
        model.load_state_dict(state)
    (images, labels), optimiser = sample(), torch.optim.SGD(model.parameters(), rate)
    for batch in rows.repeat(3).split(50):
        optimiser.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
    return model.state_dict()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A model that was tuned from a public base on real images, and three copies of it."""
    base = trained(None, torch.arange(500), 0.1)
    parties = Parties(
        tmp_path_factory.mktemp("tuned"), trained(base, torch.arange(500, 1000), 0.02)
    )
    files = {name: parties.deliver(name) for name in NAMES}
    copies = {name: load_file(file) for name, file in files.items()}
    return SimpleNamespace(parties=parties, base=base, files=files, copies=copies)


def require_proved(parties, suspect, names=("south",), **options):
    assert set(parties.claim(suspect, **options).recovered) == set(names)
    finding = parties.judge(suspect, **options)
    assert finding.conclusive and not finding.rests_on_keeper
    assert set(finding.to_dict()["claims"][0]["proved"]) == set(names)


def test_a_leak_rests_on_the_keepers_word_until_the_arbiter_has_the_recipients_key(tuned):
    parties, suspect, claim = tuned.parties, tuned.files["south"], tuned.parties.root / "a.claim"
    assert cli("claim", suspect, "--keys", parties.keys, "--out", claim).exit_code == 0

    def judged(*options):
        return json.loads(cli("judge", claim, "--suspect", suspect, "--json", *options).stdout)

    alone = judged()
    assert (
        alone["verified"] and alone["rests_on_keeper"] and "--recipient-key" in alone["summary"][2]
    )
    wrong = judged("--recipient-key", f"south={parties.public_keys['north']}")
    assert not wrong["verified"] and wrong["claims"][0]["refuted"] == ["south"]
    proved = judged("--recipient-key", f"south={parties.public_keys['south'].upper()}")
    assert proved["conclusive"] and not proved["rests_on_keeper"]
    assert proved["summary"][2].startswith("It does not rest on a keeper's word.")
    page = claim.with_suffix(".finding.html").read_text()
    assert parties.requests["south"].sha256 in page and "Request, parcel" in page
    assert f"--recipient-key south={parties.public_keys['south']}" in page
    assert "Whose key signed a request" in page
    assert not parties.claim(load_file(parties.model))
    assert not fedseal.judge(claim, tuned.files["north"], recipient_keys=parties.public_keys)


THEFTS = {
    "4 bits": lambda copy: {name: rounded(tensor, 4) for name, tensor in copy.items()},
    "tuned": lambda copy: trained(copy, torch.arange(1000, 1500), 0.05),
    "reordered units": lambda copy: (
        copy
        | {name: copy[name].flip(0) for name in ("1.weight", "1.bias")}
        | {"3.weight": copy["3.weight"].flip(1)}
    ),
}


@pytest.mark.parametrize("theft", THEFTS)
def test_a_changed_copy_is_proved_without_the_accused(tuned, theft):
    require_proved(tuned.parties, THEFTS[theft](tuned.copies["south"]))


def test_each_colluder_is_proved_and_one_without_a_key_is_not(tuned):
    mean = {n: sum(copy[n] for copy in tuned.copies.values()) / 3 for n in tuned.base}
    require_proved(tuned.parties, mean, NAMES)
    keys = {name: key for name, key in tuned.parties.public_keys.items() if name != "west"}
    finding = tuned.parties.judge(mean, recipient_keys=keys)
    assert finding.rests_on_keeper and "keeper's word, in part" in finding.summary()[2]
    assert set(finding.to_dict()["claims"][0]["proved"]) == {"north", "south"}


def test_a_gguf_file_is_proved_from_a_claim_that_holds_only_a_sample(tmp_path):
    parties = Parties(tmp_path, llama(width=256, layers=4))
    require_proved(parties, write_gguf(tmp_path / "leak.gguf", load_file(parties.deliver("south"))))
    assert (tmp_path / "leak.claim").stat().st_size < parties.model.stat().st_size


def test_an_adapter_that_was_merged_into_its_base_is_proved(tmp_path):
    base = {f"layers.{n}.weight": torch.randn(256, 256) / 16 for n in range(4)}
    shapes = {"lora_A": (8, 256), "lora_B": (256, 8)}
    adapter = {
        name.replace("weight", f"{factor}.weight"): torch.randn(shape) / 16
        for name in base
        for factor, shape in shapes.items()
    }
    parties = Parties(tmp_path, adapter)
    own = load_file(parties.deliver("south"))
    merged = {
        name: tensor
        + 2
        * own[name.replace("weight", "lora_B.weight")]
        @ own[name.replace("weight", "lora_A.weight")]
        for name, tensor in base.items()
    }
    require_proved(parties, {name: tensor.bfloat16() for name, tensor in merged.items()}, base=base)


def test_a_recipient_who_resets_half_of_the_blocks_is_convicted_by_its_disclosure(tuned):
    parties, suspect = tuned.parties, {}
    for name, tensor in tuned.copies["west"].items():
        is_reset = torch.arange(tensor.numel()).view_as(tensor) % BLOCKS < BLOCKS // 2
        suspect[name] = torch.where(is_reset, tuned.base[name], tensor)
    filing = parties.claim(suspect)
    assert filing.recipients == ("west",) and not filing.recovered
    silent = parties.judge(suspect, refused="west")
    assert silent.verified and silent.rests_on_keeper and not silent.conclusive
    assert "“west” refused a disclosure" in silent.summary()[2]
    assert filing.readings["west"] in str(silent)
    parties.judge(suspect, out=parties.root / "silent.html")
    assert "no secret but the readings" in (parties.root / "silent.html").read_text()

    answer, secret = parties.root / "west.disclosure", parties.requests["west"].secret
    wrapped = filing.readings["west"].upper().replace("F", "F\n ")
    assert cli("disclose", secret, "--readings", wrapped, "--out", answer).exit_code == 0
    convicted = parties.judge(suspect, disclosures=answer)
    assert convicted.conclusive and not convicted.rests_on_keeper
    assert "convicts it" in convicted.summary()[2]

    for lie in ({"matches": BLOCKS // 4}, {"earlier": 3}, {"note": None}):
        with pytest.raises(fedseal.CannotCheck, match="altered or false"):
            parties.judge(suspect, disclosures=edited(answer, **lie))
    with pytest.raises(fedseal.CannotCheck, match="limit"):
        parties.judge(suspect, disclosures=edited(answer, padding="x" * (1 << 20)))
    with pytest.raises(fedseal.CannotCheck, match="cannot have refused"):
        parties.judge(suspect, disclosures=answer, refused="west")
    with pytest.raises(fedseal.FedsealError, match="belong to another request"):
        fedseal.disclose(parties.requests["north"].secret, filing.readings["west"], answer)
    parties.claim(tuned.copies["north"])
    with pytest.raises(fedseal.CannotCheck, match="readings of no claim"):
        parties.judge(tuned.copies["north"], disclosures=answer)


def test_a_thief_who_negates_its_offset_in_some_blocks_cannot_flip_its_bits(tuned):
    unmarked, suspect = load_file(tuned.parties.model), {}
    for name, tensor in tuned.copies["south"].items():
        is_negated = torch.arange(tensor.numel()).view_as(tensor) % BLOCKS < BLOCKS // 3
        suspect[name] = torch.where(is_negated, 2 * unmarked[name] - tensor, tensor)
    require_proved(tuned.parties, suspect)


@pytest.mark.parametrize("bit", [0, 1])
def test_a_recipient_who_picks_its_bits_is_still_proved(tmp_path, monkeypatch, bit):
    parties = Parties(tmp_path, weights())
    asked = parties.ask("south")
    monkeypatch.setattr(Secret, "choice", commit_to(asked, [bit] * BLOCKS))
    require_proved(parties, fedseal.unpack(parties.pack(asked), asked.secret, tmp_path / "c").copy)


def test_a_recipient_who_mixes_its_two_parcels_and_an_ordinary_copy_is_still_proved(tmp_path):
    parties = Parties(tmp_path, weights(width=256))
    first, earlier = load_file(parties.deliver("south")), parties.requests["south"]
    asked = parties.ask("south", key=earlier.secret)
    second = load_file(fedseal.unpack(parties.pack(asked), asked.secret, tmp_path / "c").copy)
    third = fedseal.Fingerprinter(parties.keys).issue(load_file(parties.model), to="south")
    require_proved(parties, {n: (first[n] + second[n]) / 2 for n in first})
    require_proved(parties, {n: first[n] + second[n] - third[n] for n in first})


def test_a_copy_that_can_only_be_queried_is_traced_and_convicts_by_disclosure(tmp_path):
    def model_of(state):
        model = nn.Sequential(nn.Linear(128, 96), nn.ReLU(), nn.Linear(96, 64))
        model.load_state_dict(state)
        return model

    parties = Parties(tmp_path, state := weights())
    served = model_of(load_file(parties.deliver("south")))
    options = {"model": model_of(state), "examples": torch.randn(4, 128)}
    filing = parties.claim(served.forward, **options)
    assert filing.recipients == ("south",)
    finding = parties.judge(
        served.forward, disclosures=parties.disclose("south", filing).file, **options
    )
    assert finding.verified and not finding.rests_on_keeper


def test_a_member_signs_with_its_registered_key_which_the_claims_registry_cannot_vouch_for(
    tmp_path,
):
    keys, registry = ROOT / "tests/stored/v1-parties/robwe-loop", tmp_path / "registry.json"
    server, member = (load_key(next(keys.rglob(f"{n}.key"))) for n in ("server", "client-0"))
    parties, file = Parties(tmp_path, weights()), next(keys.rglob("client-0.key"))
    with pytest.raises(fedseal.FedsealError, match="could sign a request in your name"):
        parties.ask("north", key=next(keys.rglob("server.key")))
    founded = Registry.gather(server, [Commitment.to(member)], institutions={0: "north"})
    with pytest.raises(fedseal.FedsealError, match="not one that you gave"):
        parties.pack(parties.ask("north"), registry=founded.save(registry) and registry)
    asked = parties.ask("north", key=file)
    copy = fedseal.unpack(parties.pack(asked, registry=registry), asked.secret, tmp_path / "c").copy
    published = founded.add_fingerprints(server, KeeperFolder(parties.keys).public_key)
    published.save(registry)
    parties.claim(copy, registry=registry)
    assert asked.public_key == published.members.history[0][0].commitment.public_key.hex()
    assert not parties.judge(copy, digests=published.digest).rests_on_keeper

    # The keeper could have founded this registry itself, with a member of its own as "north".
    unconfirmed = parties.judge(copy, recipient_keys=None, digests=published.digest)
    assert unconfirmed.rests_on_keeper and "registry holds that key" in str(unconfirmed)
