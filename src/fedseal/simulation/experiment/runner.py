"""Runs an experiment round by round, so that it can be killed at any moment and resumed."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fedseal.data.rows import Collate
from fedseal.default_device import ignores_default_device
from fedseal.errors import FedsealError
from fedseal.federation.messages import Receipt
from fedseal.federation.recipe import Job, Measure
from fedseal.federation.sampling import sample_clients, sample_size
from fedseal.federation.screening import HUGE, NOT_FINITE
from fedseal.models.weights import device_of, is_finite
from fedseal.randomness import seeded
from fedseal.simulation.engines.choice import choose_engine
from fedseal.simulation.engines.reference import ReferenceEngine
from fedseal.simulation.experiment import outcome
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.divergence import likely_cause
from fedseal.simulation.experiment.evaluation import Evaluator
from fedseal.simulation.experiment.loading import Source, flattened, load_experiment
from fedseal.simulation.experiment.parties import Parties, make_parties
from fedseal.simulation.experiment.resuming import identity_of, require_resumable
from fedseal.simulation.experiment.settings import Experiment
from fedseal.simulation.experiment.setup import UserInputs, build_setup
from fedseal.simulation.experiment.timing import Timing
from fedseal.storage import as_path, write_json

log = logging.getLogger("fedseal")
Progress = Callable[[str, int, int], None]
"""Told a stage's name, how much of it is done, and its total."""


def run(
    experiment: Source,
    out: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    model: nn.Module | None = None,
    datasets: Sequence[Any] | None = None,
    test: Any = None,
    loss: Measure | None = None,
    metric: Measure | None = None,
    collate_fn: Collate | None = None,
) -> dict[str, Any]:
    """Simulate a federation, write its run directory, and return its summary.

    Args:
        experiment: A TOML file, a preset's name, or a dictionary of settings. With "data.label"
            in `overrides`, it may also be a CSV file or a folder with one for each client.
        out: The run directory, which receives the models, keys, summary and report.
        overrides: Values for settings such as "federation.rounds", in place of the experiment's.
        resume: Whether to go on with the run that `out` holds. Otherwise it must be new or empty.
        model: A module to train in place of the one that the experiment names. It is not changed.
        datasets: A torch Dataset for each client, in place of the experiment's data.
        test: The Dataset on which to measure. It is needed with `datasets`.
        loss: The function to minimise, which takes a batch's outputs and targets and returns one
            number. By default it is the model's own loss, if it has one, or cross-entropy.
        metric: A function of the same form, which is measured on the test set.
        collate_fn: Joins rows of `datasets` and `test` into a batch, as a DataLoader's does.

    Returns:
        What summary.json holds, such as "accuracy", the "flagged" clients, the "registry_digest",
        and a row for each of the "clients".

    Raises:
        FedsealError: The settings, data, model or loss cannot be used, `out` is in use or holds
            another run, or training diverged.
    """
    counted = {} if datasets is None else {"federation.clients": len(datasets)}
    changes = {**counted, **(overrides or {})}
    if model is None:
        refuse_stored_code(experiment, out, changes)
    settings = load_experiment(experiment, changes)
    own = UserInputs(model, datasets, test, loss, metric, collate_fn)
    return execute(settings, RunDirectory(out), resume, own)


def refuse_stored_code(
    source: Source, out: str | os.PathLike[str], overrides: Mapping[str, Any]
) -> None:
    """An experiment file that the user wrote may name code. The one that a run stored may not."""
    if isinstance(source, Mapping) or not as_path(source).is_file():
        return
    home = RunDirectory(Path(source).parent)
    is_a_run = home.holds_training() or home.path.resolve() == Path(out).resolve()
    names_model = "model.name" in dict(flattened(overrides))
    if is_a_run and Path(source) == home.experiment_file and not names_model:
        home.refuse_code("name it yourself with --set model.name=NAME, or in overrides= in Python")


@ignores_default_device
def execute(
    experiment: Experiment,
    directory: RunDirectory,
    resume: bool = False,
    own: UserInputs | None = None,
    progress: Progress = lambda *_: None,
    report: bool = True,
) -> dict[str, Any]:
    directory.admit(experiment, resume)
    with seeded(experiment.seed, "run"):
        # Whatever can be refused is refused before the folder is touched.
        setup = build_setup(experiment, own or UserInputs(), directory)
        parties = make_parties(setup, directory, resume)
        in_memory = setup.corpus.train.in_memory and setup.test.in_memory
        sampled = sample_size(experiment.federation.clients, experiment.federation.fraction)
        engine = choose_engine(experiment.engine, setup.model, setup.recipe, sampled, in_memory)
        with closing(engine), directory.locked():
            directory.admit(experiment, resume)
            timing = Timing(directory.timing_file, device_of(setup.model))
            summary = _Run(parties, engine, directory, timing, progress).to_the_end()
            if report:
                # Imported here, because matplotlib loads slowly.
                from fedseal.simulation.experiment.reporting import write_report

                write_report([directory], directory.report_file)
            return summary


def train_round(
    parties: Parties, engine: ReferenceEngine, sampled: list[int], timing: Timing
) -> list[Receipt]:
    """It leaves the checkpoint to the caller, which stores the clients in it too."""
    server, clients = parties.server, parties.clients

    def job_of(client: int) -> Job:
        with timing.of("server"):
            broadcast = server.broadcast(client)
        return Job(clients[client].plan(broadcast), parties.data[client])

    with timing.of("round"):
        for job, trained in engine.train(map(job_of, sampled)):
            if parties.backdoors:
                trained = parties.backdoors.upload(job.plan.client, job.plan.weights, trained)
            upload = clients[job.plan.client].upload(server.round, trained, len(job.data))
            with timing.of("server"):
                server.receive(upload)
        with timing.of("server"):
            return server.close_round(save=False)


class _Run:
    """One simulation, from its checkpoint to its summary."""

    def __init__(
        self,
        parties: Parties,
        engine: ReferenceEngine,
        directory: RunDirectory,
        timing: Timing,
        progress: Progress,
    ) -> None:
        self.parties, self.engine, self.directory = parties, engine, directory
        self.setup, self.timing, self.progress = parties.setup, timing, progress
        self.evaluator = Evaluator(parties, engine)
        self.identity = identity_of(self.setup)
        self.log: list[str] = []

    def to_the_end(self) -> dict[str, Any]:
        directory, server = self.directory, self.parties.server
        rounds = self.setup.experiment.federation.rounds
        self._open()
        if server.round < rounds:
            for outdated in directory.results:
                outdated.unlink(missing_ok=True)
        while server.round < rounds:
            self.progress("Training", server.round, rounds)
            self._round()
        self.progress("Training", rounds, rounds)
        directory.save_metrics(self.log)
        with self.timing.of("finish"):
            self._finish()
        outcome.save_results(directory, self.parties)
        self.progress("Measuring", 0, 1)
        self.evaluator.is_finished = True
        summary = outcome.summarise(self.parties, self.evaluator, list(map(json.loads, self.log)))
        self.progress("Measuring", 1, 1)
        self.timing.save(self.engine.name)
        write_json(directory.summary_file, summary)
        return directory.summary()

    def _open(self) -> None:
        directory, parties = self.directory, self.parties
        require_resumable(directory, self.setup)
        directory.save_experiment(self.setup.experiment)
        if parties.open():
            # The log is written before the checkpoint, so it may be a round ahead.
            self.log = list(map(json.dumps, directory.metrics()[: parties.server.round]))
            self.timing.resume(parties.server.round)
        if parties.backdoors:
            parties.backdoors.save(directory)
        if digest := parties.server.digest:
            log.info("Publish this registry digest now, to date the keys: %s", digest)

    def _round(self) -> None:
        server, clients = self.parties.server, self.parties.clients
        experiment = self.setup.experiment
        sampled = sample_clients(
            len(clients), experiment.federation.fraction, experiment.seed, server.round
        )
        receipts = train_round(self.parties, self.engine, sampled, self.timing)
        self._stop_if_diverged(sampled, receipts)
        uploads = [asdict(receipt) for receipt in sorted(receipts, key=lambda r: r.client)]
        line = {"version": 1, "round": server.round, **self.evaluator.after_round(sampled)}
        self.log.append(json.dumps(line | {"uploads": uploads}))
        self.directory.save_metrics(self.log)
        self.timing.close_round()
        self.timing.save(self.engine.name)
        server.save(clients=[client.half.state() for client in clients], **self.identity)

    def _stop_if_diverged(self, trained: Sequence[int], receipts: Sequence[Receipt] = ()) -> None:
        """In a simulation nobody sends NaN on purpose, so it means that training diverged."""
        broken = sum(receipt.reason in (NOT_FINITE, HUGE) for receipt in receipts)
        heads = (self.parties.clients[client].half.private_weights() for client in trained)
        if 2 * broken > len(receipts) or not all(map(is_finite, heads)):
            raise FedsealError(
                f"Training diverged in round {self.parties.server.round}: weights became NaN, "
                f"infinite or huge. {likely_cause(self.setup)}, and start in a new folder."
            )

    def _finish(self) -> None:
        server, clients = self.parties.server, self.parties.clients
        server.finish(partial(self.progress, "Relearning"))
        plans = (own.plan(server.broadcast(at, last=True)) for at, own in enumerate(clients))
        jobs = (Job(plan, self.parties.data[plan.client]) for plan in plans if plan.phases)
        for job, trained in self.engine.train(jobs):
            clients[job.plan.client].half.keep(trained)
            self.progress("Fitting heads", job.plan.client + 1, len(clients))
        self._stop_if_diverged(range(len(clients)))
