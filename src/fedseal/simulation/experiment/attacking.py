"""Sweeps the attacks over a finished run, and sets accuracy against evidence."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fedseal.data.rows import Collate
from fedseal.default_device import ignores_default_device
from fedseal.errors import CannotCheck, FedsealError, nearest
from fedseal.federation.recipe import Measure
from fedseal.models.layout import find_layout
from fedseal.models.weights import predict, weights_of
from fedseal.randomness import seeded
from fedseal.registry.keys import load_key
from fedseal.simulation.attacks import leaking
from fedseal.simulation.attacks.catalogue import ATTACKS
from fedseal.simulation.attacks.collusion import MOST_COLLUDERS
from fedseal.simulation.attacks.context import AttackContext, AttackedModel
from fedseal.simulation.attacks.false_claims import FALSE_CLAIMS, false_claims
from fedseal.simulation.attacks.forgery import forge
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.evaluation import accuracy_on_mix
from fedseal.simulation.experiment.leak_outcome import LeakJudge
from fedseal.simulation.experiment.runner import Progress
from fedseal.simulation.experiment.setup import SimulationSetup, UserInputs, build_setup
from fedseal.statistics import THRESHOLD
from fedseal.storage import write_json
from fedseal.verification.verifying import verify
from fedseal.watermarks.queries import answering, ask_challenge

Row = dict[str, Any]
FORGERY = "forged key"
_THIEFS_EXAMPLES, _TEST_EXAMPLES, _KEYS_ASKED = 500, 2000, 50


@ignores_default_device
def attack(
    run: str | os.PathLike[str],
    *,
    client: int = 0,
    only: Sequence[str] = (),
    model: nn.Module | str | None = None,
    datasets: Sequence[Any] | None = None,
    test: Any = None,
    loss: Measure | None = None,
    collate_fn: Collate | None = None,
) -> Row:
    """Attack one client's model, store the results as attacks.json, and return them.

    Args:
        run: The directory of a finished run.
        client: Whose model is stolen.
        only: The names of some attacks. By default all are tried.
        model: A module, or a name such as "net.py:build". It is needed if the run's model is
            neither built in nor timm's, because code that a run directory names is never imported.
        datasets: The clients' data sets, if the run was given its own.
        test: The test set that goes with `datasets`.
        loss: The loss that the run was given, if any.
        collate_fn: The function that joins rows of `datasets`, if the run was given one.

    Returns:
        What attacks.json holds. "untouched" and each row of "attacks" give the model's accuracy
        and whether its mark verifies. "wins" has the cheapest strength of each attack that removes
        the mark. "forgery" and "false_claims" say whether claims by others succeed.

    Raises:
        FedsealError: An attack or the client is unknown, or the run is unfinished, has no mark, or
            needs a model or data that is missing.
    """
    module, name = (None, model) if isinstance(model, str) else (model, None)
    own = UserInputs(module, datasets, test, loss=loss, collate_fn=collate_fn)
    return sweep(RunDirectory(run), client, only, own, model_name=name)


def sweep(
    directory: RunDirectory,
    client: int,
    only: Sequence[str],
    own: UserInputs,
    progress: Progress = lambda *_: None,
    model_name: str | None = None,
) -> Row:
    for name in only:
        if name not in (known := [*ATTACKS, FORGERY, *FALSE_CLAIMS]):
            raise FedsealError(f"There is no attack '{name}'. {nearest(name, known)}")
    if own.model is None and not model_name:
        directory.refuse_code("name it yourself with --model, or with model= in Python")
    experiment = directory.experiment_with(model_name) if model_name else directory.experiment()
    with seeded(experiment.seed, "attack"):
        _require_a_victim(directory, client, own, model_name)
        judge = _Judge(build_setup(experiment, own, directory), directory, client)
        context = judge.context
        chosen = [
            a for a in ATTACKS.values() if (not only or a.name in only) and a.applies(context)
        ]
        trials = [(attack, strength) for attack in chosen for strength in attack.strengths]
        untouched, rows = judge.measure(AttackedModel(context.model)), []
        for done, (attack, strength) in enumerate(trials):
            progress("Attacking", done, len(trials))
            with seeded(experiment.seed, attack.name, strength):
                found = judge.measure(attack.run(context, strength))
            rows.append(
                {"attack": attack.name, "measure": attack.measure, "strength": strength} | found
            )
        progress("Attacking", len(trials), len(trials))
    results = {
        "client": client,
        "untouched": untouched,
        "attacks": rows,
        "wins": _wins(rows, untouched),
    }
    if context.key and (not only or FORGERY in only):
        weights = weights_of(context.model)
        forged = forge(weights, context.key)
        results["forgery"] = {
            "verified_without_registry": verify(weights, forged).verified,
            "verified_with_registry": verify(
                weights, forged, registry=directory.registry_file
            ).verified,
        }
    with seeded(experiment.seed, "false claims"):
        claims = [name for name in FALSE_CLAIMS if not only or name in only]
        results["false_claims"] = false_claims(context, claims)
    write_json(directory.attacks_file, results)
    return results


def _require_a_victim(
    directory: RunDirectory, client: int, own: UserInputs, model_name: str | None
) -> None:
    summary = directory.summary()
    directory.require_client(client)
    if summary["registry_digest"] is None and not summary["fingerprints"]:
        raise FedsealError(f"The scheme {summary['scheme']} leaves no keyed mark to attack.")
    if not summary["classes"]:
        raise FedsealError("Attacks are weighed by their cost in accuracy, which needs classes.")
    lacks_model = summary["model"]["name"] == "own" and own.model is None and not model_name
    if lacks_model or (summary["own_data"] and own.datasets is None):
        raise FedsealError(
            "This run was given its model or data in Python. Pass the same to fedseal.attack()."
        )


def _wins(rows: list[Row], untouched: Row) -> list[Row]:
    """For each attack that removes the mark, the strength at which that costs least."""
    beaten = [row for row in rows if not row["verified"]] if untouched["verified"] else []
    cheapest = {row["attack"]: row for row in sorted(beaten, key=lambda row: row["accuracy"])}
    wins = [
        {
            "attack": name,
            "strength": row["strength"],
            "cost": untouched["accuracy"] - row["accuracy"],
        }
        for name, row in cheapest.items()
    ]
    return sorted(wins, key=lambda win: win["cost"])


class _Judge:
    def __init__(self, setup: SimulationSetup, directory: RunDirectory, client: int) -> None:
        model, is_personal = setup.model.eval(), bool(setup.layout.head)
        try:
            model.load_state_dict(directory.personalised(client)[0])
        except RuntimeError:
            raise FedsealError(
                f"The weights in {directory.path} do not fit this model. Give the run's own."
            ) from None
        others = [other for other in range(len(setup.shares)) if other != client]
        layout = setup.layout if is_personal else find_layout(model, setup.recipe.example, None)
        has_fingerprints = directory.summary()["fingerprints"]
        self._leaks = (
            LeakJudge(directory.fingerprints, [client, *others]) if has_fingerprints else None
        )
        most = leaking.MOST_COLLUDERS if self._leaks else MOST_COLLUDERS if is_personal else 1
        key = load_key(directory.key(client)) if directory.summary()["registry_digest"] else None
        self.context = AttackContext(
            model,
            replace(setup.recipe, layout=layout),
            (setup.shares[client] if is_personal else setup.spare).first(_THIEFS_EXAMPLES),
            setup.spare,
            [directory.personalised(c)[0] for c in others[: most - 1]],
            key,
            self._leaks.own_copies() if self._leaks else (),
        )
        self._test = setup.test.first(_TEST_EXAMPLES)
        self._mix = (setup.shares[client] if is_personal else self._test).labels.bincount(
            minlength=setup.layout.classes
        )
        asked = [client, *others][:_KEYS_ASKED] if key and key.challenge else []
        self._challenges = [load_key(directory.key(c)).challenge for c in asked]

    def measure(self, attacked: AttackedModel) -> Row:
        gate = attacked.gate or (lambda images: images)
        answers = predict(attacked.model, map(gate, self._test.batches(128))).argmax(1).cpu()
        found: Row = {"accuracy": accuracy_on_mix(answers, self._test.labels, self._mix)}
        if self._leaks:
            found["fingerprint"] = leak = self._leaks.measure(attacked)
            if self.context.key is None:  # the fingerprint is the only mark
                rate = leak["share"] and min(leak["share"], 1)
                return found | {
                    "verified": leak["traced"],
                    "p_value": leak["p_value"],
                    "match_rate": rate,
                }
        assert self.context.key
        if self._challenges:
            ask = answering(attacked.model)

            def served(images: Tensor) -> Tensor:
                return ask(gate(images))

            own, *_ = tallies = [ask_challenge(served, c) for c in self._challenges if c]
            return found | {
                "verified": own.p_value <= THRESHOLD,
                "p_value": own.p_value,
                "match_rate": own.rate,
                "keys_verified": sum(t.p_value <= THRESHOLD for t in tallies) / len(tallies),
            }
        try:
            verdict = verify(
                attacked.model, self.context.key, reference=self.context.model
            ).to_dict()
        except CannotCheck:
            verdict = {"verified": False}
        shown = ("verified", "p_value", "match_rate", "slice_match_rate", "aligned")
        return found | {name: verdict.get(name) for name in shown}
