"""Claims against an innocent model, prepared on the public model that it was trained from.

The claimant does all its work before the innocent model exists, so a registry and a timestamp are
no defence. What stops it is the public model as `base`, and the bar for a conclusive verdict.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F

from fedseal.errors import CannotCheck
from fedseal.federation.messages import Phase
from fedseal.models.weights import Weights, weights_of
from fedseal.registry.commitments import Commitment
from fedseal.registry.keys import Key, Secrets, bare_server_key
from fedseal.registry.registry import Registry
from fedseal.simulation.attacks.context import PAPER_TUNING, AttackContext
from fedseal.simulation.attacks.forgery import forge
from fedseal.verification.verifying import verify
from fedseal.watermarks.placement import MIN_BITS, USUAL_BITS, private_mark
from fedseal.watermarks.weight_mark import WeightMark

FITTED_KEY, FITTED_REFERENCE = FALSE_CLAIMS = "fitted key", "fitted reference"
_SEEDED = bare_server_key("forged", Secrets(None, research_seed=0))
_SERVER = _SEEDED.model_copy(update={"research": False})  # a cheat would not admit to a seed
_CLAIMANT = _SERVER.model_copy(update={"client": 0})
_STEPS, _RATE, _MARGIN, _WIDEST = 300, 0.1, 0.1, 4.0


def ordinary_key(public: Weights, layer: str) -> Key:
    """An honest key for a layer, with no more bits than its inputs' scales can fit."""
    shape = tuple(public[layer].shape)
    bits = max(min(USUAL_BITS, shape[1] // 2), MIN_BITS + 4)
    mark = private_mark(_SERVER.secret, {layer: shape}, bits, bits, in_updates=False)
    return _CLAIMANT.model_copy(update={"mark": mark})


def rescaled_to_fit(public: Weights, mark: WeightMark) -> Weights:
    """The public model with the units before the marked layer rescaled until the bits match."""
    layer, signs = mark.segments[0].tensor, 2.0 * mark.bits() - 1
    weight, names = public[layer].float(), list(public)
    logarithms = torch.zeros(weight.shape[1], requires_grad=True)
    optimiser = torch.optim.Adam([logarithms], _RATE)

    def scaled() -> torch.Tensor:
        return (weight.movedim(1, -1) * logarithms.exp()).movedim(-1, 1)

    with torch.enable_grad():
        for _ in range(_STEPS):
            optimiser.zero_grad()
            projections = mark.projections({layer: scaled() / scaled().norm()})
            F.relu(_MARGIN - signs * projections).square().sum().backward()
            optimiser.step()
            logarithms.data.clamp_(-_WIDEST, _WIDEST)
    reference = public | {layer: scaled().detach()}
    earlier = (name for name in reversed(names[: names.index(layer)]) if name.endswith("weight"))
    maker = next((name for name in earlier if public[name].shape[:1] == logarithms.shape), "")
    for name in {maker, maker.removesuffix("weight") + "bias"} & public.keys():
        reference[name] = (public[name].movedim(0, -1) / logarithms.detach().exp()).movedim(-1, 0)
    return reference


def put_forward(key: Key, innocent: Weights, public: Weights, **more: Any) -> dict[str, Any]:
    """How a claim fares when its key was registered, and the digest published, in good time."""
    registry = Registry.gather(_SERVER, [Commitment.to(key)])
    more |= {"registry": registry, "digest": registry.digest}
    alone, with_base = (verify(innocent, key, base=base, **more) for base in (None, public))
    return {
        "p_value": alone.p_value,
        "match_rate": alone.match_rate,
        "verified": alone.verified,
        "conclusive": alone.conclusive,
        "verified_with_base": with_base.verified,
    }


def false_claims(context: AttackContext, names: Sequence[str]) -> list[dict[str, Any]]:
    """The attacked model stands in for the public one, and a stranger fine-tunes it."""
    if not names:
        return []
    tuned = context.trained(context.model, context.data, Phase("all", 1), PAPER_TUNING)
    public, innocent = (
        {n: t.cpu() for n, t in weights_of(m).items()} for m in (context.model, tuned)
    )
    rows = []
    if FITTED_KEY in names:
        key = forge(public, _CLAIMANT)
        rows.append({"claim": FITTED_KEY} | put_forward(key, innocent, public))
    layers = [
        name for name, tensor in public.items() if name.endswith("weight") and tensor.ndim > 1
    ]
    if FITTED_REFERENCE in names and layers:
        key = ordinary_key(public, layers[-1])
        assert key.mark
        try:
            found = put_forward(key, innocent, public, reference=rescaled_to_fit(public, key.mark))
        except CannotCheck:  # the rescaled model is of no use as a reference
            return rows
        rows.append({"claim": FITTED_REFERENCE} | found)
    return rows
