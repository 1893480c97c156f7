"""Asynchronous Orbax checkpoints of a TrainState, as one flat table of named arrays."""

import logging
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util

from sparsereel.errors import InputError
from sparsereel.model.parts import Tree
from sparsereel.offload.host import is_on_host
from sparsereel.parallel.plan import ParallelPlan
from sparsereel.training.state import TrainState

FORMAT_VERSION = 1
_SEPARATOR = "-"
_EXPECTED_WARNINGS = ("Skipping merge of OCDBT checkpoints", "Given directory is read only")


class Checkpoints:
    """The checkpoints in one folder. Leaving the `with` block waits for a save in flight."""

    def __init__(self, folder: Path, *, keep: int | None = None, buffer_gb: int | None = None) -> None:
        """Without `keep` the folder is only read. `buffer_gb` limits how much is being read or written at once."""
        self.folder = folder.absolute()
        if keep is None:
            options = ocp.CheckpointManagerOptions(read_only=True, create=False, save_interval_steps=0)
        else:
            options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        logging.getLogger("absl").addFilter(_is_news)
        # OCDBT, the default, cannot read back what it wrote under a path with brackets, such as runs/lr[3].
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False, save_concurrent_gb=buffer_gb, restore_concurrent_gb=buffer_gb
        )
        self._manager = ocp.CheckpointManager(self.folder, options=options, item_handlers=handler)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._manager.close()

    def save(self, state: TrainState, data_fingerprint: str) -> None:
        """Returns once the state is copied to the host, and writes the files in the background.

        A state that lives on the host is written from where it lies, and this returns when that is done.
        """
        metadata = {
            "format_version": FORMAT_VERSION,
            "data": data_fingerprint,
            "base": (digest := state.base.digest if state.base else ""),
            "plan": state.plan and state.plan.to_json(),
            "bucket_plans": {size: plan.to_json() for size, plan in (state.bucket_plans or {}).items()},
        }
        arrays = _by_name(state._replace(working=None, base=None if digest else state.base))
        self._manager.save(state.step, args=ocp.args.PyTreeSave(arrays), custom_metadata=metadata, force=True)
        if any(map(is_on_host, arrays.values())):
            self._manager.wait_until_finished()

    def metadata(self, step: int) -> dict[str, Any]:
        metadata = self._manager.metadata(step).custom_metadata
        if metadata["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{self.folder} has format version {metadata['format_version']}, which needs a newer sparsereel"
            )
        return metadata

    def restore(self, step: int, like: TrainState) -> TrainState:
        """Reads the leaves that `like` has, so parts set to None cost nothing. A base that was left out is None.

        A `jax.ShapeDtypeStruct` there is read into its sharding and type, and a NumPy array or a number onto the host.
        """
        metadata = self.metadata(step)
        like = like._replace(base=None if metadata["base"] else like.base)
        wanted, stored = _by_name(like), self._manager.item_metadata(step).tree
        for name, leaf in wanted.items():
            if name not in stored:
                raise InputError(f"the checkpoint {self.folder / str(step)} lacks {name}")
            if (shape := tuple(getattr(stored[name], "shape", None) or ())) != np.shape(leaf):
                raise InputError(
                    f"{name} in {self.folder / str(step)} has shape {shape}, and this config needs {np.shape(leaf)}"
                )
        placement = {name: _placement(leaf) for name, leaf in wanted.items()}
        found = self._manager.restore(
            step, args=ocp.args.PyTreeRestore(wanted, restore_args=placement, partial_restore=True)
        )
        state = jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])
        plan, others = metadata["plan"], {s: ParallelPlan.from_json(p) for s, p in metadata["bucket_plans"].items()}
        return state._replace(plan=plan and ParallelPlan.from_json(plan), bucket_plans=others or None)

    def read(self, step: int, path: list[str]) -> Tree:
        """All that is stored below this path of the state, as nested NumPy arrays."""
        prefix, stored = _SEPARATOR.join([*path, ""]), self._manager.item_metadata(step).tree
        if not (names := [name for name in stored if name.startswith(prefix)]):
            return {}
        placement = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
        found = self._manager.restore(
            step, args=ocp.args.PyTreeRestore(dict.fromkeys(names, 0), restore_args=placement, partial_restore=True)
        )
        return traverse_util.unflatten_dict({name.removeprefix(prefix): found[name] for name in names}, sep=_SEPARATOR)


def latest_step(folder: Path) -> int | None:
    """The newest complete checkpoint. Orbax gives a folder its bare number only once the save has finished."""
    return max((int(path.name) for path in folder.glob("*") if path.name.isdecimal()), default=None)


def require_latest_step(folder: Path) -> int:
    if (step := latest_step(folder)) is None:
        raise InputError(f"{folder.parent} has no checkpoint: train it first, with checkpoint.every above 0")
    return step


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns, at every save or read, of two things that are asked of it here."""
    return not any(text in str(record.msg) for text in _EXPECTED_WARNINGS)


def _by_name(tree: Tree) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=_SEPARATOR): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _placement(leaf: Any) -> ocp.RestoreArgs:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return ocp.ArrayRestoreArgs(sharding=leaf.sharding, dtype=leaf.dtype)
    return ocp.RestoreArgs(restore_type=type(leaf))
