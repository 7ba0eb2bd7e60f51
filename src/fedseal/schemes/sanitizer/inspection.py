"""The server's look at each upload: pick its backdoor units, cut a subnet, recover its trigger."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.errors import first_line
from fedseal.models.copying import copy_model
from fedseal.models.footprint import bytes_an_input, weight_bytes
from fedseal.models.weights import Weights, logits
from fedseal.randomness import seeded
from fedseal.schemes.sanitizer import subnet as subnets
from fedseal.schemes.sanitizer import targets
from fedseal.schemes.sanitizer.locating import Location, locate
from fedseal.schemes.sanitizer.recovery import Search, log_odds, refine, unstamped_log_odds
from fedseal.schemes.sanitizer.restarts import restart_from_patches
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.schemes.sanitizer.settings import SanitizerSettings
from fedseal.schemes.sanitizer.targets import Finding
from fedseal.schemes.sanitizer.unlearning import clean_unlearning, unlearn_trigger

log = logging.getLogger("fedseal")
_JUDGING_IMAGES = 32
_MEAN_IMAGES = 64
_WIDEN_EVERY = 4
_FIRST_UPLOADS = 8
_MOST_SHARING = 4


@dataclass(frozen=True)
class _Case:
    """An upload that waits for recovery."""

    client: int
    search: Search
    subnet: nn.Module
    upload: Weights


class Inspector:
    """Recovers each client's trigger from its uploads, which wait only until `recover_pending`."""

    def __init__(
        self, server_model: ServerModel, model: nn.Module, settings: SanitizerSettings, stack: bool
    ) -> None:
        """With `stack`, subnets of one shape wait for each other and run as one network."""
        self._server_model, self._settings, self._stack = server_model, settings, stack
        self.searches: dict[int, Search] = {}
        self.locations: dict[int, Location] = {}
        self._waiting: list[_Case] = []
        self._units = _units_of(model, server_model) if settings.subnet < 1 else []
        # A narrowed transformer misleads for many rounds, so widening would come too late.
        starts_whole = settings.widen and server_model.has_layer_norm
        self._first_share = 1.0 if starts_whole else settings.subnet
        # Half of the budget is for uploads that wait, and half for activations.
        self._half_budget = settings.memory_mb << 19
        case_bytes = 3 * weight_bytes(model)
        self._most_waiting = max(1, self._half_budget // case_bytes) if stack else 1
        with server_model.running():
            self._whole_at_once = self._images_at_once(server_model.with_weights({}))

    def _images_at_once(self, model: nn.Module) -> int:
        return max(1, self._half_budget // bytes_an_input(model, self._server_model.example))

    def inspect(self, client: int, round: int, upload: Weights, sent: Weights) -> Weights:
        """The weights to average in place of the upload: by default, the upload itself."""
        settings, server_model = self._settings, self._server_model
        if client not in self.searches or not settings.spread:
            self.searches[client] = Search.start(
                server_model.layout.classes, server_model.shape, self._first_share
            )
        search = self.searches[client]
        is_due = self._is_due(client, round)
        if not (is_due or search.rounds < _FIRST_UPLOADS or settings.alters_uploads):
            return upload
        with seeded(server_model.seed, "inspect", round, client):
            # The first search starts from nothing, and has nowhere to be stuck.
            if settings.restarts and server_model.convolves and search.rounds:
                restart_from_patches(search, server_model.with_weights(upload), server_model)
            selection = self._backdoor_units(upload, sent, search.share)
            self._waiting.append(_Case(client, search, self._subnet(upload, selection), upload))
            if len(self._waiting) >= self._most_waiting or settings.unlearn_uploads:
                self.recover_pending(round, sent)
            if settings.unlearn_uploads:
                upload = unlearn_trigger(server_model, upload, self.finding(client).trigger)
        return subnets.zeroed(upload, selection) if settings.prune else upload

    def _is_due(self, client: int, round: int) -> bool:
        return (round + client) % self._settings.recovery_every == 0

    def _backdoor_units(self, upload: Weights, sent: Weights, share: float) -> subnets.Selection:
        if not self._units or share >= 1:
            return {}
        if self._settings.ranking == "uwc":
            change = clean_unlearning(self._server_model, upload)
        else:
            change = {name: upload[name] - sent[name] for name in self._server_model.layout.trained}
        return subnets.select(self._units, change, share, self._settings.least_width)

    def _subnet(self, upload: Weights, selection: subnets.Selection) -> nn.Module:
        server_model = self._server_model
        model = server_model.with_weights(upload)
        if not selection:
            return copy_model(model).requires_grad_(False)
        with server_model.running(), torch.autocast(server_model.device.type, enabled=False):
            subnet = subnets.narrow(model, selection, server_model.example)
            if self._settings.fold_means:
                ((images, _),) = server_model.batches(min(_MEAN_IMAGES, self._whole_at_once), 1)
                subnets.fold_means(subnet, model, selection, images)
        return subnet

    def recover_pending(self, round: int, sent: Weights) -> None:
        """Recover on the uploads that wait. Call it once more at the end of a round."""
        alike = defaultdict(list)
        for case in self._waiting:
            alike[case.search.share, len(case.search.classes)].append(case)
        self._waiting = []
        for cases in alike.values():
            # All clients meet the same images, so how they are grouped changes nothing.
            with seeded(self._server_model.seed, "recover", round):
                ((images, _),) = self._server_model.batches(_JUDGING_IMAGES, 1)
                self._refine([case.subnet for case in cases], [case.search for case in cases])
            for case in cases:
                case.search.rounds += 1
                if self._settings.target == "gain":
                    self._judge(case, sent, images)
                if self._settings.restarts and self._server_model.convolves:
                    self._locate(case, round)

    def _locate(self, case: _Case, round: int) -> None:
        found, earlier = self._recovered(case.client), self.locations.get(case.client)
        if earlier and earlier.target != found.trigger.target:
            earlier = None
        is_placed = earlier and earlier.form
        if not found.is_planted or (is_placed and not self._is_due(case.client, round)):
            return
        with seeded(self._server_model.seed, "locate", round, case.client):
            upload = self._server_model.with_weights(case.upload)
            location = locate(upload, self._server_model, found.trigger.target, earlier)
        self.locations[case.client] = location

    def _refine(self, models: list[nn.Module], searches: list[Search]) -> None:
        settings, server_model = self._settings, self._server_model
        size, steps = settings.recovery_batch, settings.recovery_steps
        if settings.recovery_epochs:
            steps = max(1, round(settings.recovery_epochs * server_model.steps_an_epoch(size)))
        else:  # each class is stamped on every image, so many classes get by with fewer
            size = max(1, size // min(len(searches[0].classes), _MOST_SHARING))
        batches = (images for images, _ in server_model.batches(size, steps))
        with server_model.running():
            refine(models, searches, batches, self._images_at_once(models[0]), self._stack)

    def _judge(self, case: _Case, sent: Weights, images: Tensor) -> None:
        search, stamped, unstamped = case.search, [], []
        with self._server_model.running():
            for weights in (sent, case.upload):
                model = self._server_model.with_weights(weights)
                at_once = self._whole_at_once
                stamped.append(log_odds(model, search.free, search.classes, images, at_once))
                unstamped.append(unstamped_log_odds(model, search.classes, images))
        gain, bias = ((new - old).mean(1).nan_to_num(0, 0, 0) for old, new in (stamped, unstamped))
        search.gain += gain
        search.excess += gain - bias.clamp(min=0)
        search.swing += (float(gain.abs().median()) - search.swing) / search.rounds
        # A trigger that steers the subnet and not the upload shows that the subnet is too narrow.
        misleads = stamped[1][search.gain.argmax()].sigmoid().mean() < 0.5
        if self._settings.widen and misleads and search.rounds % _WIDEN_EVERY == 0:
            search.share = min(1.0, 2 * search.share)
        if self._settings.drop_classes:
            targets.drop_hopeless(search)

    def finding(self, client: int) -> Finding:
        found, location = self._recovered(client), self.locations.get(client)
        return location.applied_to(found) if location and found.is_planted else found

    def _recovered(self, client: int) -> Finding:
        if self._settings.target == "outlier":
            return targets.by_outlier(self.searches[client])
        return targets.by_gain(self.searches[client])

    def findings_in(self, final: Weights, clients: list[int]) -> dict[int, Finding]:
        """Post hoc, nothing ties a trigger to a client, so nobody is reported.

        The triggers are dealt out, the smallest first.
        """
        search = Search.start(self._server_model.layout.classes, self._server_model.shape, 1.0)
        with seeded(self._server_model.seed, "post hoc"):
            self._refine([self._subnet(final, {})], [search])
        order = search.mask_norms().argsort().tolist()
        return {c: Finding(search.trigger(order[c % len(order)]), False) for c in clients}

    def state(self) -> dict[str, Any]:
        return {
            "searches": [[client, vars(one)] for client, one in self.searches.items()],
            "locations": [[client, vars(one)] for client, one in self.locations.items()],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.searches = {client: Search(**one) for client, one in state["searches"]}
        self.locations = {client: Location(**one) for client, one in state["locations"]}


def _units_of(model: nn.Module, server_model: ServerModel) -> list[subnets.Units]:
    """The model's units, if a trial cut works. Otherwise none, so that it is used whole."""
    try:
        with seeded(server_model.seed, "trial cut"):
            units = subnets.find_units(model, server_model.example, server_model.layout.last_layer)
            selection = subnets.select(units, {}, share=0.3, least=1)
            with server_model.running(), torch.autocast(server_model.device.type, enabled=False):
                whole = server_model.with_weights({})
                trial = subnets.narrow(whole, selection, server_model.example)
                subnets.fold_means(trial, whole, selection, server_model.example)
                outputs = logits(trial(server_model.example)).shape[1]
        if units and outputs == server_model.layout.classes:
            return units
        cause = "no layer can lose units"
    except Exception as error:  # tracing fails in as many ways as there are models
        cause = first_line(error)
    log.warning("The model cannot be narrowed (%s). Triggers are recovered on all of it.", cause)
    return []
