"""Who is reported for a trigger: python benchmarks/sanitizer/false_alarms.py NETWORK SEED...

For each seed, ten clients with IID labels and ten with Dirichlet 0.5. Three of the ten plant a
patch, which counts as working if it steers half of the images in the final model.
"""

import argparse
from collections import Counter
from tempfile import TemporaryDirectory

from federation import NETWORKS, Federation

import fedseal

PLANS = [["patch"]] * 3 + [[]] * 7
IMAGES = 800
# Rounds and batch size.
SIZES = {"mlp": (20, 32), "resnet": (10, 32), "mobilenet": (12, 32), "vit": (36, 64)}


def count(network, seed, skew):
    run = Federation(network, PLANS, seed, IMAGES, skew=skew)
    with TemporaryDirectory() as folder:
        server = fedseal.Sanitizer(
            run.model, run.defence, clients=len(PLANS), folder=folder, seed=seed
        )
        for sent, uploads in run.train(*SIZES[network]):
            server.inspect(sent, uploads)
        success = run.attack_success(run.with_fresh_statistics(run.model))
    # Who is reported is settled before relearning, which would take most of the time.
    inspector = server._server.half.pipeline.inspector
    reported = [client for client in inspector.searches if inspector.finding(client).is_reported]
    groups = ["working" if rate >= 50 else "weak" for rate in success] + ["clean"] * 7
    return Counter((group, client in reported) for client, group in enumerate(groups))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("seeds", type=int, nargs="+")
    options = parser.parse_args()
    totals = {None: Counter(), 0.5: Counter()}
    for seed in options.seeds:
        for skew, total in totals.items():
            total += count(options.network, seed, skew)
            shares = (
                f"{group} {total[group, True]} of {total[group, True] + total[group, False]}"
                for group in ("clean", "working", "weak")
            )
            labels = f"Dirichlet {skew}" if skew else "IID"
            print(f"{labels}, reported up to seed {seed}: {', '.join(shares)}", flush=True)
