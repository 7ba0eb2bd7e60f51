"""FLARE's own server runner and workflows in this process, with sites that are plain functions.

The server is built from the exported job, as a real one is. No port is opened.
"""

import json
import time
from copy import deepcopy
from pathlib import Path
from pkgutil import resolve_name
from tempfile import mkdtemp
from threading import Thread
from unittest.mock import MagicMock

from nvflare.apis.client import Client
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey, ReturnCode, ServerCommandKey
from nvflare.apis.fl_context import FLContextManager
from nvflare.apis.impl.wf_comm_server import WFCommServer
from nvflare.apis.server_engine_spec import ServerEngineSpec
from nvflare.apis.shareable import make_reply
from nvflare.apis.workspace import Workspace
from nvflare.private.defs import SpecialTaskName
from nvflare.private.event import fire_event
from nvflare.private.fed.server import server_runner
from nvflare.private.fed.server.server_json_config import WorkFlow
from nvflare.private.fed.utils.fed_utils import fobs_initialize

SITES = ["north", "south", "west"]


class JobFailed(Exception):
    pass


def built(config):
    """Optimisers and schedulers are left for their owners to build."""
    if not (isinstance(config, dict) and "path" in config) or "torch.optim" in config["path"]:
        return config
    return resolve_name(config["path"])(**{k: built(v) for k, v in config.get("args", {}).items()})


def filters_in(entries, direction):
    return {
        f"{task}/{direction}": [built(one) for one in entry["filters"]]
        for entry in entries
        for task in entry["tasks"]
    }


class Job(FLComponent):
    """`answer(site, task's name, task)` gives a site's result. `claimed` is the name it gives."""

    def __init__(self, recipe, folder, answer, sites=SITES, claimed=lambda site: site):
        super().__init__()
        self.answer, self.claimed, self.panics, self.tasks = answer, claimed, [], []
        self.clients = [Client(site, site) for site in sites]
        self.root = Path(mkdtemp(dir=folder))
        recipe.export(str(self.root / "exported"))
        config = json.loads(next(self.root.glob("**/config_fed_server.json")).read_text())
        self.components = {entry["id"]: built(entry) for entry in config["components"]}
        workflows = [WorkFlow(entry["id"], built(entry)) for entry in config["workflows"]]
        for workflow in workflows:
            workflow.controller._task_check_period = 0.005
            workflow.controller.set_communicator(WFCommServer(0.005))
        self.handlers = [self, *self.components.values(), *(w.controller for w in workflows)]
        outgoing = filters_in(config["task_data_filters"], "out")
        incoming = filters_in(config["task_result_filters"], "in")
        settings = server_runner.ServerRunnerConfig(60, 0, workflows, outgoing, incoming)
        self.engine = self._engine()
        self.runner = server_runner.ServerRunner(settings, "job", self.engine)
        self.runner.check_end_run_readiness = lambda _: None
        self.handlers.append(self.runner)

    def _engine(self):
        for name in ("startup", "local"):
            (self.root / name).mkdir()
        workspace = Workspace(str(self.root), "server")
        self.app = Path(workspace.get_app_dir("job"))
        engine = MagicMock()
        engine.__class__ = ServerEngineSpec
        stickers = {FLContextKey.WORKSPACE_OBJECT: workspace, FLContextKey.APP_ROOT: str(self.app)}
        engine.new_context = FLContextManager(engine, "server", "job", {}, stickers).new_context
        engine.get_workspace, engine.get_component = lambda: workspace, self.components.get
        engine.get_clients, engine.get_cell = lambda: self.clients, lambda: None
        engine.build_component = lambda config: resolve_name(config["path"])(**config["args"])
        engine.get_participating_clients = lambda: {c.name: c for c in self.clients}
        engine.fire_event = lambda event, fl_ctx: fire_event(
            event, [h for h in self.handlers if isinstance(h, FLComponent)], fl_ctx
        )
        return engine

    def handle_event(self, event_type, fl_ctx):
        if event_type == EventType.FATAL_SYSTEM_ERROR:
            self.panics.append(fl_ctx.get_prop(FLContextKey.EVENT_DATA))

    def run(self):
        fobs_initialize()
        with self.engine.new_context() as fl_ctx:
            fl_ctx.set_prop(FLContextKey.RUNNER, self.runner, private=True, sticky=True)
        server = Thread(target=self.runner.run, daemon=True)
        server.start()
        try:
            while server.is_alive():
                for client in self.clients:
                    self._serve(client)
                time.sleep(0.01)
        finally:
            self.runner.abort_signal.trigger(True)
        if self.panics:
            raise JobFailed(self.panics[0])
        return self

    def _context_of(self, client):
        fl_ctx = self.engine.new_context()
        peer = FLContextManager(None, self.claimed(client.name), "job").new_context()
        fl_ctx.set_peer_context(peer)
        return fl_ctx

    def _serve(self, client):
        name, task_id, task = self.runner.process_task_request(client, self._context_of(client))
        if name in (SpecialTaskName.TRY_AGAIN, SpecialTaskName.END_RUN):
            return
        self.tasks.append((client.name, name, deepcopy(task)))
        if task.get_return_code() == ReturnCode.OK:
            result = self.answer(client.name, name, deepcopy(task))
        else:
            result = make_reply(ReturnCode.BAD_TASK_DATA)
        result.set_cookie_jar(task.get_cookie_jar())
        result.set_header(ServerCommandKey.FL_CLIENT, client)
        fl_ctx = self._context_of(client)
        fl_ctx.get_peer_context().set_prop(FLContextKey.SHAREABLE, result, sticky=False)
        self.runner.process_submission(client, name, task_id, result, fl_ctx)

    def sent(self, site, name="train"):
        """The parameters of each task of that name that the site was sent."""
        return [task["DXO"]["data"] for to, kind, task in self.tasks if (to, kind) == (site, name)]

    @property
    def model_file(self):
        return self.app / "FL_global_model.pt"
