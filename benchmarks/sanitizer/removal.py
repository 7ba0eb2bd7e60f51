"""Nine backdoors from six clients: python benchmarks/sanitizer/removal.py NETWORK SEED..."""

import argparse
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from federation import NETWORKS, Federation

import fedseal

# What each client plants. The first also triples its update.
PLANS = [
    ["scaled", "one-class"],
    ["patch", "second patch"],
    ["trojan"],
    ["large", "warp"],
    ["blend"],
    ["wave"],
]
# Images a client, rounds and batch size.
SIZES = {
    "mlp": (2000, 20, 64),
    "resnet": (1000, 12, 32),
    "mobilenet": (1000, 16, 32),
    "vit": (1200, 30, 64),
}


def trained(network, seed, poisoned, classes):
    each, rounds, batch = SIZES[network]
    federation = Federation(network, PLANS, seed, each, poisoned=poisoned, classes=classes)
    return federation, list(federation.train(rounds, batch))


def measure(network, seed, classes=10):
    (run, rounds), (control, _) = (trained(network, seed, p, classes) for p in (True, False))
    model, fresh = run.model, run.with_fresh_statistics
    accuracy = max(run.accuracy(model), run.accuracy(fresh(model)))
    rates = {
        "undefended": run.attack_success(fresh(model)),
        "never poisoned": run.attack_success(fresh(control.model)),
    }
    with TemporaryDirectory() as folder:
        server = fedseal.Sanitizer(model, run.defence, clients=len(PLANS), folder=folder, seed=seed)
        for sent, uploads in rounds:
            server.inspect(sent, uploads)
        reported = server.finish(model)
        verified = [
            bool(fedseal.verify(model.eval(), key)) for key in Path(folder).glob("keys/*.key")
        ]
    rates["sanitised"] = run.attack_success(model)
    rates["fresh statistics"] = run.attack_success(fresh(model))
    print(f"{network}, seed {seed}: {', '.join(kind for _, kind in run.triggers)}")
    for name, each in rates.items():
        excess = each - rates["never poisoned"]
        print(
            f"  {name:17}{' '.join(f'{rate:3.0f}' for rate in each)}   mean {each.mean():4.1f}; "
            f"over never poisoned {excess.mean():.1f}, at worst {excess.max():.1f}"
        )
    print(
        f"  accuracy {accuracy:.1f} -> {run.accuracy(model):.1f}; {sum(verified)} of "
        f"{len(verified)} keys verify; reported {reported}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--classes", type=int, default=10)
    options = parser.parse_args()
    logging.basicConfig(format="  %(message)s")
    logging.getLogger("fedseal").setLevel(logging.INFO)
    for seed in options.seeds:
        measure(options.network, seed, options.classes)
