"""The base of what fedseal adds to a job's server."""

from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.job_config.api import FedJob, JobCtx

from fedseal.errors import FedsealError, first_line


class ServerComponent(FLComponent):
    """Follows the server's events, and stops the job if it fails.

    A filter sees only the tasks that are named for it. Events come for every task, before the
    job's own outgoing filters and after its incoming ones. FLARE makes the component again on the
    server, from those attributes that have the names of its arguments.
    """

    component_id: str

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder

    def add_to_fed_job(self, job: FedJob, ctx: JobCtx, **_: Any) -> None:
        # Otherwise FLARE would copy fedseal's source into the job.
        job.set_app_packages([*job.job.app_packages, "fedseal"])
        if job.add_component(self.component_id, self, ctx) != self.component_id:
            raise FedsealError(f"The recipe already has {self.component_id}. Add it only once.")

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        # FLARE would only log an exception, and go on with the job.
        try:
            if event_type == EventType.START_RUN:
                self._require_folder_outside_workspace(fl_ctx)
            self.on_event(event_type, fl_ctx)
        except FedsealError as error:
            self.system_panic(str(error), fl_ctx)
        except Exception as error:
            self.system_panic(f"fedseal failed: {first_line(error)}", fl_ctx)
            raise

    def on_event(self, event_type: str, fl_ctx: FLContext) -> None:
        raise NotImplementedError

    @property
    def path(self) -> Path:
        return Path(self.folder).expanduser()

    def _require_folder_outside_workspace(self, fl_ctx: FLContext) -> None:
        workspace = Path(fl_ctx.get_workspace().get_root_dir()).resolve()
        if fl_ctx.get_prop(FLContextKey.SIMULATE_MODE):
            workspace = workspace.parent  # which the simulator empties before each run
        if self.path.resolve().is_relative_to(workspace):
            raise FedsealError(
                f"{self.path} is in FLARE's workspace {workspace}, where its secrets could be "
                "downloaded or deleted with the job. Choose a folder outside it."
            )


def was_aborted(fl_ctx: FLContext) -> bool:
    return bool(fl_ctx.get_run_abort_signal().triggered)
