"""Converts between a TrainState and a checkpoint, which is a flat table of named arrays that Orbax stores."""

import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util

from sparsereel.engine.state import TrainState
from sparsereel.errors import InputError
from sparsereel.migrations import migrated_measurements
from sparsereel.model.parts import Tree
from sparsereel.parallel.plan import ParallelPlan
from sparsereel.parallel.processes import decided_by_leader
from sparsereel.runs.checkpoints.folder import newest_whole_step, read_metadata, whole_steps
from sparsereel.sparsity.measured import Measured

_SEPARATOR = "-"
MOMENTS = f"{_SEPARATOR}moments{_SEPARATOR}"  # marks the names of the optimizers' arrays


class Checkpoint:
    """Reads the checkpoint of one step, whole or in parts."""

    def __init__(self, folder: Path, step: int, *, buffer_gb: int | None = None) -> None:
        """Opens the checkpoint without checking it. `buffer_gb` limits how much is being read at once."""
        check_place(folder)
        self.path, self.step = folder.absolute() / str(step), step
        self.metadata = read_metadata(self.path)
        self._reader = ocp.Checkpointer(orbax_handler(buffer_gb))

    @classmethod
    def newest(cls, folder: Path, *, with_moments: bool = False, buffer_gb: int | None = None) -> "Checkpoint":
        """Opens the newest checkpoint that is not damaged.

        The optimizers' moments are most of its bytes, and only training reads them, so only `with_moments` checks them.
        """
        unread = None if with_moments else MOMENTS
        return cls(folder, decided_by_leader(lambda: newest_whole_step(folder, unread)), buffer_gb=buffer_gb)

    @classmethod
    def of_step(cls, folder: Path, step: int | None, *, buffer_gb: int | None = None) -> "Checkpoint":
        """Opens the checkpoint of this step, whose weights must be undamaged, or with None the newest that is."""
        if step is None:
            return cls.newest(folder, buffer_gb=buffer_gb)
        return cls(folder, decided_by_leader(lambda: whole_steps(folder, [step], MOMENTS)[0]), buffer_gb=buffer_gb)

    def restore(self, like: TrainState) -> TrainState:
        """Returns the stored state, with only the leaves that `like` has, so that parts set to None cost nothing.

        A `jax.ShapeDtypeStruct` in `like` is read into its sharding and type, and a NumPy array or a number onto the
        host. A LoRA's frozen base weights are None if the checkpoint left them out.
        """
        like = like._replace(base=None if self.metadata["base"] else like.base)
        measured = self.measured() or like.measured
        like = like._replace(measured=None)  # type: ignore[arg-type]
        wanted = _by_name(like)
        self._check_holds(wanted)
        found = self._load(wanted, {name: _restore_args(leaf) for name, leaf in wanted.items()})
        state = jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])
        plan, others = self.metadata["plan"], self.metadata["bucket_plans"]
        return state._replace(
            measured=measured,
            plan=ParallelPlan.from_json(plan) if plan else None,
            bucket_plans={size: ParallelPlan.from_json(other) for size, other in others.items()} or None,
        )

    def measured(self) -> Measured | None:
        """Returns what the run had measured of its attention. Earlier formats kept nothing without DSV layers."""
        if "measured" in self.metadata:
            return Measured.from_json(self.metadata["measured"])
        arrays = self.read(["sparsity"])
        return Measured.from_json(migrated_measurements(arrays)) if arrays else None

    def read(self, path: list[str]) -> Tree:
        """Returns everything that is stored below this path of the state, as nested NumPy arrays."""
        prefix = _SEPARATOR.join([*path, ""])
        names = [name for name in self.metadata["shapes"] if name.startswith(prefix)]
        if not names:
            return {}
        found = self._load(dict.fromkeys(names, 0), dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray)))
        return traverse_util.unflatten_dict({name.removeprefix(prefix): found[name] for name in names}, sep=_SEPARATOR)

    def _check_holds(self, wanted: dict[str, Any]) -> None:
        for name, leaf in wanted.items():
            if name not in self.metadata["shapes"]:
                raise InputError(f"the checkpoint {self.path} lacks {name}")
            shape = tuple(self.metadata["shapes"][name])
            if shape != np.shape(leaf):
                raise InputError(f"{name} in {self.path} has shape {shape}, and this config needs {np.shape(leaf)}")

    def _load(self, wanted: dict[str, Any], placement: dict[str, ocp.RestoreArgs]) -> dict[str, Any]:
        arguments = ocp.args.PyTreeRestore(wanted, restore_args=placement, partial_restore=True)
        return self._reader.restore(self.path, args=arguments)


def stored_form(state: TrainState, data_fingerprint: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the state's arrays by name, and the metadata that `Checkpoint` needs to read them back."""
    digest = state.base.digest if state.base else ""
    arrays = _by_name(state._replace(working=None, measured=None, base=None if digest else state.base))  # type: ignore[arg-type]
    return arrays, {
        "data": data_fingerprint,
        "base": digest,
        "measured": state.measured.to_json(),
        "plan": state.plan.to_json() if state.plan else None,
        "bucket_plans": {size: plan.to_json() for size, plan in (state.bucket_plans or {}).items()},
        "shapes": {name: np.shape(leaf) for name, leaf in arrays.items()},
    }


def check_place(folder: Path) -> None:
    """Raises an InputError if TensorStore cannot keep arrays under this path.

    It takes a backslash for a slash, and would silently put the arrays elsewhere.
    """
    path = str(folder.absolute())
    if re.search(r"[\\\ud800-\udfff]", path):
        raise InputError(f"checkpoints cannot be kept under {path!a}: it has a backslash, or is not UTF-8")


def orbax_handler(buffer_gb: int | None) -> ocp.PyTreeCheckpointHandler:
    """Returns the Orbax handler that writes and reads checkpoints, at most `buffer_gb` at once."""
    # OCDBT, the default, cannot read back what it wrote under a path with brackets, such as runs/lr[3].
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        save_concurrent_gb=buffer_gb,
        restore_concurrent_gb=buffer_gb,
        # On a GPU, Orbax would copy the whole state into XLA's pinned pool, which has a limit and never shrinks.
        enable_pinned_host_transfer=False,
    )


def _by_name(tree: Tree) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=_SEPARATOR): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _restore_args(leaf: Any) -> ocp.RestoreArgs:
    """Returns the arguments with which Orbax restores an array like this leaf."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return ocp.ArrayRestoreArgs(sharding=leaf.sharding, dtype=leaf.dtype)
    return ocp.RestoreArgs(restore_type=type(leaf))
