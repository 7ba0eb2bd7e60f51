"""A stock FLARE client. It saves each model that it has trained, which is what could leak."""

import sys
from pathlib import Path

import nvflare.client as flare
import torch
from fashion import Net, train

flare.init()
model, site = Net(), flare.get_site_name()
while flare.is_running():
    task = flare.receive()
    model.load_state_dict(task.params)
    steps = train(model, site, task.current_round)
    torch.save(model.state_dict(), Path(sys.argv[1], f"{site}.pt"))
    flare.send(flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": steps}))
