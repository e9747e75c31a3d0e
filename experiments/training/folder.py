"""A run's folder. docs/experiments.md describes its files."""

import contextlib
import dataclasses
import hashlib
import json
import os
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import jax
import orbax.checkpoint as ocp

import optax_lbfgs
from experiments.errors import UserError
from experiments.thesis import published
from experiments.training.records import Outcome, Plan
from experiments.workloads import Problem

FORMAT = 2
_LOCK = "lock"


def settings_of(problem: Problem, plan: Plan) -> dict[str, Any]:
    """All that decides a run's result, apart from the code and the machine."""
    data: dict[str, Any] = {"data": problem.fingerprint, "subset": problem.data.is_subset}
    if problem.narrowing > 1:
        data["narrowing"] = problem.narrowing
    return {"format": FORMAT, "workload": problem.name, **data, **dataclasses.asdict(plan)}


def name_of(settings: dict[str, Any]) -> str:
    """A folder's name that only these settings get."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return f"{settings['workload']}-{settings['optimizer']}-{digest[:10]}"


def write_json(path: Path, content: Any) -> None:
    """Writes the file whole or not at all."""
    path.with_suffix(".draft").write_text(json.dumps(content, indent=1), "utf-8")
    path.with_suffix(".draft").replace(path)


def _as_stored() -> ocp.args.StandardRestore:
    """Reads a checkpoint without a target, whatever devices wrote it."""
    device = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    return ocp.args.StandardRestore(fallback_sharding=device)


class RunFolder:
    """Each file appears whole or not at all, so a run may be killed at any moment."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings = path.expanduser().absolute(), settings

    @classmethod
    def of(cls, settings: dict[str, Any], root: Path, path: Path | None) -> "RunFolder":
        """The folder `path`, or the one for these settings under `root`, in the format it has."""
        # Format 1 left out the thesis's threshold, which was its default.
        implied = {k: v for k, v in settings["options"].items() if {k: v} != published.THRESHOLD}
        for options in (settings["options"], implied):
            older = settings | {"format": 1, "options": options}
            folder = cls(path or root / name_of(older), older)
            stored = folder._read("settings.json") if folder.path.is_dir() else None
            is_old = isinstance(stored, dict) and stored.get("format") == 1
            if is_old and (options is implied or stored == older):
                return folder
        return cls(path or root / name_of(settings), settings)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder, which must be new or have the same settings."""
        self._check()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout as error:
            raise UserError(f"another process is training in {self.path}.") from error
        with lock:
            if not self._check():
                write_json(self.path / "settings.json", self.settings)
            yield

    def finished(self) -> Outcome | None:
        """The outcome of a run that has ended."""
        stored = self._read("result.json")
        return stored and Outcome.of(stored)

    def resume(self, fresh: Any, devices: int) -> tuple[Any, Outcome] | None:
        """Notes the machine, and gives the last checkpoint in the form of `fresh`."""
        packages = ("jax", "jaxlib", "optax", "flax", "orbax-checkpoint", "numpy")
        machine = {
            "versions": {"python": platform.python_version()}
            | {name: metadata.version(name) for name in packages},
            "platform": platform.platform(),
            "processors": os.cpu_count(),
            "devices": [device.device_kind for device in jax.devices()[:devices]],
        }
        write_json(self.path / "machines.json", [*(self._read("machines.json") or []), machine])
        steps = [path for path in self.path.glob("checkpoints/*") if path.name.isdigit()]
        if not steps:
            return None
        last, is_current = max(steps, key=lambda p: int(p.name)), self.settings["format"] == FORMAT
        target = ocp.args.StandardRestore(fresh) if is_current else _as_stored()
        try:
            # Not through a manager, which would delete what it takes for an unfinished save.
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
                parts = ocp.args.Composite(carry=target, outcome=ocp.args.JsonRestore())
                saved = checkpointer.restore(last, args=parts)
            carry = (
                saved["carry"] if is_current else optax_lbfgs.upgrade_state(saved["carry"], fresh)
            )
            return carry, Outcome.of(saved["outcome"])
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise UserError(
                f"the checkpoint {last} is cut off or damaged ({type(error).__name__}). Remove "
                "that folder, and the run goes on from an earlier one, or from its start."
            ) from error

    def save(self, carry: Any, outcome: Outcome) -> None:
        """Replaces the checkpoint."""
        parts = ocp.args.Composite(
            carry=ocp.args.StandardSave(carry),
            outcome=ocp.args.JsonSave(dataclasses.asdict(outcome)),
        )
        with self._manager() as manager:
            manager.save(outcome.done, args=parts)

    def finish(self, outcome: Outcome) -> None:
        """Marks the run as ended."""
        write_json(self.path / "result.json", dataclasses.asdict(outcome))

    def _manager(self) -> contextlib.closing[ocp.CheckpointManager]:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        return contextlib.closing(ocp.CheckpointManager(self.path / "checkpoints", options=options))

    def _check(self) -> bool:
        """Whether the folder already holds this run."""
        stored = self._read("settings.json")
        if stored is None:
            if any(path.name not in (_LOCK, "settings.draft") for path in self.path.glob("*")):
                raise UserError(f"{self.path} holds other files: choose an empty folder.")
            return False
        if not isinstance(stored, dict) or stored != self.settings:
            old = stored if isinstance(stored, dict) else {}
            new = dict.fromkeys(old) | self.settings
            changes = (f"{k} {old.get(k)}, not {v}" for k, v in new.items() if old.get(k) != v)
            raise UserError(f"{self.path} holds a run with {'; '.join(changes)}: choose another.")
        return True

    def _read(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise UserError(f"{self.path / name} is damaged: {error}.") from error
