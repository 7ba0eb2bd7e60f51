"""A stock FedAvg job with three sites, in FLARE's simulator. One line adds each of fedseal's jobs.

python examples/flare/job.py fingerprints|sanitizer FOLDER
"""

import shlex
import sys
from pathlib import Path

from fashion import SITES, Net, held_out
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import SimEnv

import fedseal
from fedseal.flare import add_fingerprints, add_sanitizer

if len(sys.argv) != 3 or sys.argv[1] not in ("fingerprints", "sanitizer"):
    raise SystemExit(__doc__)
job, folder = sys.argv[1], Path(sys.argv[2]).resolve()
folder.mkdir(parents=True, exist_ok=True)

recipe = FedAvgRecipe(
    name=job,
    model=Net(),
    min_clients=len(SITES),
    num_rounds=3,
    train_script=str(Path(__file__).resolve().with_name("client.py")),
    train_args=shlex.quote(str(folder)),
)
if job == "fingerprints":
    add_fingerprints(recipe, folder=folder / "keeper")
else:
    add_sanitizer(recipe, held_out, folder=folder / "server")
run = recipe.execute(SimEnv(clients=SITES, workspace_root=str(folder / "workspace")))

if job == "fingerprints":
    found = fedseal.trace(folder / "south.pt", folder / "keeper")
    print(found)
    sys.exit(found.recipients != ("south",))
final = next(Path(run.get_result()).glob("server/*/app_server/FL_global_model.pt"))
keys, registry = sorted(folder.glob("server/keys/client-*.key")), folder / "server/registry.json"
verdicts = [fedseal.verify(final, key, registry=registry, model=Net()) for key in keys]
print(*verdicts, sep="\n\n")
sys.exit(not all(verdicts))
