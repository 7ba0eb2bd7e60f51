"""The run directory: where each file lives, and who may write there."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import nn

from fedseal.data.tables.encoding import TableEncoding
from fedseal.default_device import ignores_default_device
from fedseal.errors import FedsealError
from fedseal.federation.checkpoint import CHECKPOINT_FILE, REGISTRY_FILE, read_checkpoint
from fedseal.federation.frozen import FROZEN_FILE
from fedseal.migrations.runs import binding_settings_of_file, upgrade_attacks, upgrade_summary
from fedseal.models.build import BUILT_IN, Blueprint
from fedseal.models.weights import Weights
from fedseal.registry.keys import key_name
from fedseal.simulation.experiment.loading import Tree, fixed_settings, load_experiment, to_toml
from fedseal.simulation.experiment.settings import Experiment
from fedseal.storage import (
    as_path,
    read_bytes,
    read_json,
    tensors_from_bytes,
    write_atomically,
    write_weights,
)

# A built-in model or one of timm's own. Any other name points at a file, a module or a hub.
_HARMLESS_MODEL = re.compile(r"(timm:)?[\w.-]+")


class RunDirectory:
    """The folder of one run."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = as_path(path)
        self.experiment_file = self.path / "experiment.toml"
        self.summary_file = self.path / "summary.json"
        self.timing_file = self.path / "timing.json"
        self.attacks_file = self.path / "attacks.json"
        self.attacks_plot = self.path / "attacks.png"
        self.report_file = self.path / "report.html"
        self.registry_file = self.path / REGISTRY_FILE
        self.keys = self.path / "keys"
        self.fingerprints = self.keys / "fingerprints"
        self.global_model = self.path / "models" / "global.safetensors"
        self.undefended_model = self.path / "models" / "undefended.safetensors"
        self._metrics_file = self.path / "metrics.jsonl"
        self._checkpoint_file = self.path / CHECKPOINT_FILE
        self._frozen_file = self.path / FROZEN_FILE

    @property
    def results(self) -> list[Path]:
        """What more rounds would outdate."""
        return [self.summary_file, self.attacks_file, self.attacks_plot, self.report_file]

    def key(self, client: int | None) -> Path:
        return self.keys / key_name(client)

    def head(self, client: int) -> Path:
        return self.path / "models" / f"head-{client}.safetensors"

    def trigger(self, client: int, recovered: bool = False) -> Path:
        return self.path / "triggers" / f"{'recovered' if recovered else 'client'}-{client}.npz"

    def owns(self, file: Path) -> bool:
        """Whether the file is a head, a key, or any path that this object has as an attribute."""
        own = [path.resolve() for path in vars(self).values() if path != self.path]
        is_head = file.name.startswith("head-") and file.with_name("global.safetensors").exists()
        return (
            is_head or file.resolve() in own or file.resolve().is_relative_to(self.keys.resolve())
        )

    def admit(self, experiment: Experiment, resume: bool) -> None:
        """Refuse to mix this run with whatever the folder holds."""
        if not self.experiment_file.exists():
            if self.path.is_file() or any(self.path.glob("[!.]*")):
                raise FedsealError(
                    f"{self.path} exists and is not an empty folder. Choose another."
                )
            return
        if not resume:
            raise FedsealError(
                f"{self.path} already holds a run, whose keys could not be made again. "
                "Add --resume to go on with it, or choose another folder."
            )
        before = binding_settings_of_file(fixed_settings(self.experiment()))
        self.require_settings(before, experiment, f"Resume with {self.experiment_file}")

    def require_settings(self, before: Tree, experiment: Experiment, remedy: str) -> None:
        now = fixed_settings(experiment)
        if changed := [
            f"{name} was {old} and is now {now[name]}"
            for name, old in before.items()
            if now.get(name, old) != old
        ]:
            raise FedsealError(
                f"Cannot resume {self.path} with other settings: {'; '.join(changed)}. "
                f"{remedy}, or start in a new folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its holder dies, so none goes stale."""
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise FedsealError(
                f"Another run is using {self.path}. Choose another folder."
            ) from None
        except OSError as error:
            raise FedsealError(f"Cannot write in {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()

    def experiment(self) -> Experiment:
        """The stored settings, to be read. Their model is built only after `refuse_code`."""
        if not self.experiment_file.exists():
            inside = [file.parent for file in sorted(self.path.glob("*/experiment.toml"))]
            raise FedsealError(
                f"{self.path} is not a run directory: it has no experiment.toml."
                + (f" Did you mean {inside[0]}?" if inside else "")
            )
        return load_experiment(self.experiment_file)

    def experiment_with(self, model_name: str) -> Experiment:
        """The stored settings, with the model that the user names."""
        self.experiment()
        return load_experiment(self.experiment_file, {"model.name": model_name})

    def refuse_code(self, remedy: str) -> None:
        """A run may come from anybody, so its files never choose code to import."""
        name = self.experiment().model.name
        if not _HARMLESS_MODEL.fullmatch(name):
            raise FedsealError(
                f"The run in {self.path} builds its model with {name!r}, and fedseal "
                f"runs no code that a stored file names. If you trust that code, {remedy}."
            )

    def holds_training(self) -> bool:
        written = self._checkpoint_file, self._metrics_file, self.summary_file, self.registry_file
        return any(file.exists() for file in written)

    def save_experiment(self, experiment: Experiment) -> None:
        write_atomically(self.experiment_file, to_toml(experiment))

    def summary(self) -> dict[str, Any]:
        if not self.summary_file.exists():
            self.experiment()
            raise FedsealError(
                f"The run in {self.path} has not finished. Go on with it: "
                f"fedseal run {self.experiment_file} --out {self.path} --resume"
            )
        summary = read_json(self.summary_file, "summary")
        if not {"accuracy", "clients", "model"} <= summary.keys():
            raise FedsealError(f"{self.summary_file} is damaged. Run with --resume to remake it.")
        return upgrade_summary(summary)

    def attacks(self) -> dict[str, Any] | None:
        """The results of the last sweep of attacks, if there was one."""
        if not self.attacks_file.exists():
            return None
        return upgrade_attacks(read_json(self.attacks_file, "run's file"))

    def require_client(self, client: int) -> None:
        clients = len(self.summary()["clients"])
        if not 0 <= client < clients:
            raise FedsealError(f"The run has clients 0 to {clients - 1}, not {client}.")

    def metrics(self) -> list[dict[str, Any]]:
        try:
            return list(map(json.loads, read_bytes(self._metrics_file, "log").splitlines()))
        except ValueError:
            raise FedsealError(
                f"{self._metrics_file} is damaged. Restore it from a copy."
            ) from None

    def save_metrics(self, lines: list[str]) -> None:
        write_atomically(self._metrics_file, "".join(f"{line}\n" for line in lines))

    def checkpoint(self) -> Any:
        return read_checkpoint(self.path)

    def save_model(
        self, path: Path, model: nn.Module, blueprint: Blueprint, table: TableEncoding | None = None
    ) -> None:
        about: dict[str, Any] = {"table": table.plain()} if table else {}
        if blueprint.name in BUILT_IN:
            about["model"] = blueprint.model_dump(exclude_none=True)
        write_weights(path, model.state_dict(), about)

    def personalised(self, client: int) -> tuple[Weights, dict[str, Any]]:
        """The global model under whatever the client has of its own: a head, or a whole copy."""
        weights, about = _read_model(self.global_model)
        if self.head(client).exists() or self.head(0).exists():
            weights |= _read_model(self.head(client))[0]
        return weights, about


def _read_model(path: Path) -> tuple[Weights, dict[str, Any]]:
    return tensors_from_bytes(read_bytes(path, "model"), str(path))


@ignores_default_device
def export(run: str | os.PathLike[str], client: int, out: str | os.PathLike[str]) -> Path:
    """Write one client's whole personalised model as a safetensors file.

    Args:
        run: The directory of a finished run.
        client: The client's number, counted from 0.
        out: The file to write. It loads into the run's model with `load_state_dict`. After a
            run on CSV files it also holds the columns' scales and categories, for `predict`.

    Returns:
        The path of that file.

    Raises:
        FedsealError: The run is unfinished or has no such client, or `out` would replace a key or
            a file of the run.
    """
    directory, target = RunDirectory(run), Path(out)
    directory.require_client(client)
    if target.suffix == ".key" or directory.owns(target):
        raise FedsealError(f"{target} would replace a key or a file of the run. Choose another.")
    write_weights(target, *directory.personalised(client))
    return target
