"""Contenders take turns round by round, so that a slow spell of the machine hits them all."""

import argparse
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from fedseal.federation.sampling import sample_clients
from fedseal.simulation.engines.choice import choose_engine
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.evaluation import Evaluator
from fedseal.simulation.experiment.loading import load_experiment, merged
from fedseal.simulation.experiment.parties import make_parties
from fedseal.simulation.experiment.runner import train_round
from fedseal.simulation.experiment.setup import UserInputs, build_setup
from fedseal.simulation.experiment.timing import Timing


def options(description):
    """A parser with the options that every race has."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--source", help="the data set, as data.source")
    parser.add_argument("--rounds", type=int, help="the first of them is not timed")
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="count CPU seconds, for one thread on a busy machine",
    )
    return parser


def setup_of(*settings, model=None):
    return build_setup(load_experiment(merged(*settings)), UserInputs(model))


def sampled(setup, round):
    federation = setup.experiment.federation
    return sample_clients(federation.clients, federation.fraction, setup.experiment.seed, round)


def ours(setup):
    """A contender trains a round each time it is asked, and gives a function for its accuracy."""
    experiment = setup.experiment
    engine = choose_engine(
        experiment.engine, setup.model, setup.recipe, len(sampled(setup, 0)), True
    )
    with closing(engine), TemporaryDirectory() as folder:
        parties = make_parties(setup, RunDirectory(folder))
        parties.open()
        evaluator = Evaluator(parties, engine)
        while True:
            clients = sampled(setup, parties.server.round)
            train_round(parties, engine, clients, Timing(Path(), torch.device("cpu")))
            yield lambda clients=clients: evaluator.accuracies(clients, setup.test)[0]


def race(contenders, rounds, clock):
    """Seconds for each round but the first, which also sets up; and each accuracy at the end."""
    seconds, measures = {name: [] for name in contenders}, {}
    for _ in range(rounds):
        for name, contender in contenders.items():
            start = clock()
            measures[name] = next(contender)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[name].append(clock() - start)
    results = {name: (times[1:], measures[name]()) for name, times in seconds.items()}
    for contender in contenders.values():
        contender.close()
    return results


def print_race(results):
    """Speeds are the median over rounds of the first contender's time divided by each one's."""
    baseline = next(iter(results.values()))[0]
    print(f"\n| after {len(baseline) + 1} rounds | seconds a round | speed | accuracy |")
    print("|---|---|---|---|")
    for name, (times, accuracy) in results.items():
        speed = median(theirs / own for theirs, own in zip(baseline, times))
        print(f"| {name} | {median(times):.2f} | {speed:.2f} | {accuracy:.1%} |", flush=True)
