"""One client's local training, as plainly as it can be written."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.data.examples import Examples, rows_at_once
from fedseal.errors import FedsealError, first_line
from fedseal.federation.optimisers import LocalOptimiser
from fedseal.federation.recipe import Job, Recipe
from fedseal.models.calls import Inputs, call, map_tensors, placer, tensors_in, widened
from fedseal.models.cut import find_cut
from fedseal.models.dropout import give_dropout_a_generator
from fedseal.models.heads import backbones
from fedseal.models.layout import set_part
from fedseal.models.replay import BackboneReplay
from fedseal.models.weights import Weights, device_of, load_weights, logits, tensors_of, weights_of
from fedseal.randomness import derive_seed, seeded

FEATURE_BYTES = 1 << 30


class Trainer:
    """Trains plans on one copy of the model, which it overwrites."""

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        *,
        fused: bool = False,
        around: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.model, self.recipe, self._fused, self._around = model, recipe, fused, around
        self.device, self._dropout = device_of(model), give_dropout_a_generator(model)
        self._place, self._tensors = placer(model), tensors_of(model)
        has_images = any(tensor.ndim > 3 for tensor in tensors_in(recipe.example))
        # Activations of a few images stay in the processor's cache.
        most = 32 if has_images and self.device.type == "cpu" else 64
        self.inference_batch = rows_at_once(recipe.example, most)
        self._backbones = [model.get_submodule(name) for name in backbones(model) if name]
        with around():
            example = self._place(recipe.example)
            self.cut = find_cut(model, recipe.layout, example, whole=recipe.loss is not None)

    def train(self, job: Job, phases: slice = slice(None)) -> Weights:
        """The trained head and body. A frozen tensor is returned only if the plan held it."""
        load_weights(self.model, job.plan.weights)
        for phase in range(len(job.plan.phases))[phases]:
            with self.randomness(job, phase), torch.enable_grad():
                self._train_phase(job, phase)
        left_out = set(self.recipe.layout.frozen) - job.plan.weights.keys()
        return weights_of(self.model, [name for name in self._tensors if name not in left_out])

    def check_loss(self, data: Examples) -> None:
        """Refuses a loss that fails on a first batch, or that training could not follow."""
        self.model.eval()
        batch = torch.arange(min(len(data), self.recipe.sgd.batch_size))
        try:
            with torch.enable_grad(), warnings.catch_warnings():
                # PyTorch only warns when a loss compares every output with every target.
                warnings.filterwarnings("error", "Using a target size")
                loss = self.recipe.loss_of(*self.outputs(*data.pairs(batch)))
        except Exception as error:  # the user's code may raise anything
            raise FedsealError(
                f"The loss fails on the first batch ({first_line(error)}). It is called as "
                "loss(outputs, targets), with all that the model returns."
            ) from error
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise FedsealError(
                "The loss must be a tensor of one number, computed from the outputs. Take the "
                "mean over the batch, and use neither item(), detach() nor argmax()."
            )

    def randomness(self, job: Job, phase: int) -> AbstractContextManager[None]:
        """Only a random model or a user's data set draws from the global generators."""
        occasion = "train", job.plan.round, job.plan.client, phase
        self._dropout.manual_seed(derive_seed(self.recipe.seed, "dropout", *occasion))
        if job.data.in_memory and not self.recipe.layout.is_random:
            return nullcontext()
        return seeded(self.recipe.seed, *occasion)

    def _train_phase(self, job: Job, index: int) -> None:
        phase, layout = job.plan.phases[index], self.recipe.layout
        is_head = phase.part == "head"
        features = self.features(job.data) if is_head and not self.recipe.uses_own_loss else None
        parameters = set_part(self.model, layout, phase.part)
        if not parameters:
            return
        shared = [self._tensors[name] for name in layout.trained_in("body")]
        optimiser = LocalOptimiser(parameters, shared, self.recipe.sgd, self._fused)
        examples = len(features[0]) if features else len(job.data)  # a row may give several crops
        epochs = self.recipe.epochs(job.plan, index, examples)
        replays = is_head and self._backbones and not features and len(epochs) > 1
        steps = (
            self._replayed(job.data, epochs) if replays else self._steps(job.data, epochs, features)
        )
        for outputs, targets in steps:
            loss = self.recipe.loss_of(outputs, targets)
            if phase.penalty:
                loss = loss + phase.penalty(self._tensors)
            optimiser.step(loss)

    def _steps(
        self, data: Examples, epochs: Tensor, features: list[Tensor] | None
    ) -> Iterator[tuple[Any, Any]]:
        for batch in (b for epoch in epochs for b in epoch.split(self.recipe.sgd.batch_size)):
            if features:
                yield self.head_outputs([feature[batch] for feature in features])
            else:
                yield self.outputs(*data.pairs(batch))

    def _replayed(self, data: Examples, epochs: Tensor) -> Iterator[tuple[Any, Any]]:
        """Every epoch has the first one's batches, in an order of its own."""
        batches = epochs[0].split(self.recipe.sgd.batch_size)
        replay, room = BackboneReplay(self._backbones, FEATURE_BYTES), FEATURE_BYTES
        cached: dict[int, tuple[Any, Any]] = {}
        for number in epochs[:, : len(batches)].argsort(1).flatten().tolist():
            pair = cached.get(number) or data.pairs(batches[number])
            if number not in cached:
                room -= sum(tensor.nbytes for tensor in tensors_in(pair))
                if room > 0:
                    cached[number] = pair  # fetched again, it might be cropped or masked otherwise
            with replay.batch(number) if number in cached else nullcontext():
                step = self.outputs(*pair)
            yield step

    def outputs(self, inputs: Inputs, targets: Any) -> tuple[Any, Any]:
        """What the model returns for a batch, and the targets on its device."""
        targets = map_tensors(lambda tensor: tensor.to(self.device), targets)
        labels = {"labels": targets} if self.recipe.uses_own_loss else {}
        with self.forward_pass():
            return widened(call(self.model, self._place(inputs), **labels)), targets

    def head_outputs(self, features: list[Tensor]) -> tuple[Any, Tensor]:
        """As `outputs`, from what `features` gave."""
        assert self.cut
        with self._around():
            return widened(self.cut.back(*features[:-1])), features[-1]

    @torch.no_grad()
    def features(self, data: Examples) -> list[Tensor] | None:
        """What the body as it stands gives the head, and lastly the targets.

        None if they cannot be cut out, or are too large or too ragged to be held.
        """
        if self.cut is None:
            return None
        self.model.eval()
        pieces: list[tuple[Tensor, ...]] = []
        for inputs, targets in map(data.pairs, torch.arange(len(data)).split(self.inference_batch)):
            if not isinstance(targets, Tensor):
                return None
            with self.forward_pass():
                pieces.append((*self.cut.front(self._place(inputs)), targets.to(self.device)))
            is_ragged = any(a.shape[1:] != b.shape[1:] for a, b in zip(pieces[0], pieces[-1]))
            bytes_a_row = sum(part.nbytes for part in pieces[0]) / min(
                self.inference_batch, len(data)
            )
            if is_ragged or bytes_a_row * len(data) > FEATURE_BYTES:
                return None
        whole = [torch.cat(parts) for parts in zip(*pieces)]
        if self.recipe.precision == "bf16":  # the head itself runs in its own type
            dtype = self._tensors[next(iter(self.recipe.layout.trained_in("head")))].dtype
            whole[:-1] = [
                part.to(dtype) if part.is_floating_point() else part for part in whole[:-1]
            ]
        return whole

    @torch.no_grad()
    def answers(self, data: Examples, features: list[Tensor] | None = None) -> Tensor:
        """The classes that the model as it stands predicts."""
        self.model.eval()
        if features:
            return logits(self.head_outputs(features)[0]).argmax(1).cpu()
        with self.forward_pass():
            batches = map(self._place, data.batches(self.inference_batch))
            scores = [logits(call(self.model, inputs)) for inputs in batches]
        return torch.cat(scores).argmax(1).cpu()

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        enabled = self.recipe.precision == "bf16"
        with torch.autocast(self.device.type, torch.bfloat16, enabled), self._around():
            yield
