"""Holds the model that is being sampled. Of two experts, only one is on the devices at a time."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

from sparsereel.config.run import RunConfig
from sparsereel.digests import files_digest
from sparsereel.engine.network import Network, Parameters
from sparsereel.model.wan.lora_source import PEFT_SETTINGS, LoraSource, loras_of_expert
from sparsereel.planning.fit import claim_memory
from sparsereel.planning.host import host_memory
from sparsereel.runs.experts import sampling_sources
from sparsereel.runs.restore import TrainedWeights
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling.branches import with_branches_apart
from sparsereel.sampling.loading import check_is_sparse, for_pretrained, model_reader

_logger = logging.getLogger(__name__)


class _Parked(NamedTuple):
    """Holds an expert in ordinary host memory, with the place that each of its weights goes back to."""

    parameters: TrainedWeights
    shardings: list[Any]

    @classmethod
    def of(cls, parameters: TrainedWeights) -> "_Parked":
        shardings = [x.sharding if x.committed else None for x in jax.tree.leaves(parameters.weights)]
        return cls(parameters._replace(weights=jax.device_get(parameters.weights)), shardings)

    def restored(self) -> TrainedWeights:
        leaves, structure = jax.tree.flatten(self.parameters.weights)
        return self.parameters._replace(
            weights=jax.tree.unflatten(structure, map(jax.device_put, leaves, self.shardings))
        )


class SampledModel:
    """Loads a run's or a pretrained model when it is first wanted. Making one runs the checks that need no weights."""

    def __init__(
        self,
        workdir: str | Path | None,
        config: RunConfig,
        step: int | None = None,
        loras: Sequence[LoraSource] = (),
        *,
        is_reused: bool = False,
    ) -> None:
        """Checks the model. If it `is_reused` for several videos, an idle expert waits in host memory if it fits."""
        self._run = None if workdir is None else Workdir(workdir)
        self._config, self.is_reused = config, is_reused
        self._networks: dict[RunConfig, dict[str, Network]] = {}
        self._merged: tuple[object, ...] | None = None  # the step, the LoRAs, and the digest of their files
        self._readers: dict[str, Callable[[], TrainedWeights]] = {}
        self._loaded: dict[str, TrainedWeights] = {}  # never more than one
        self._parked: dict[str, _Parked] = {}
        self._has_claimed_memory = False
        self.use(step, loras)
        _logger.info("%s", self.first_network(config).backends)

    def use(self, step: int | None, loras: Sequence[LoraSource]) -> None:
        """Sets the save, and the LoRAs that are merged in. If they or their files have changed, it reads them anew."""
        files = [source.file for source in (*map(LoraSource.parse, self._config.model.loras), *loras)]
        files += [file.with_name(PEFT_SETTINGS) for file in files]
        wanted = step, list(loras), files_digest(filter(Path.is_file, files))
        if wanted == self._merged:
            return
        readers = {}
        for expert, (run, _) in sampling_sources(self._run, self._config).items():
            is_beside_a_run = run is None and self._run is not None  # the step is then that run's
            network, own = self.networks(self._config)[expert], loras_of_expert(loras, expert)
            readers[expert] = model_reader(run.path if run else None, network, None if is_beside_a_run else step, own)
        self._merged = wanted
        self._readers = readers
        self._loaded.clear()
        self._parked.clear()

    def first_network(self, config: RunConfig) -> Network:
        """Returns the network with which sampling starts."""
        return next(iter(self.networks(config).values()))

    def load(self, config: RunConfig, expert: str) -> tuple[Network, Parameters]:
        """Returns an expert, or for an empty name the whole model, fitted to the size of video in `config`."""
        network = self.networks(config)[expert]
        if not self._has_claimed_memory:
            claim_memory(network.config, network.mesh, training=False)
            self._has_claimed_memory = True
        if expert not in self._loaded:
            self._unload()
            self._loaded[expert] = (
                self._parked[expert].restored() if expert in self._parked else self._readers[expert]()
            )
        check_is_sparse(network, self._loaded[expert].measured, self._run.path if self._run else "the model")
        parameters = self._loaded[expert].parameters(network)
        return network, parameters if config.grid == self._config.grid else parameters._replace(plan=None)

    def networks(self, config: RunConfig) -> dict[str, Network]:
        """Returns the network of each expert, by its name, for a config that may differ in size and sampler."""
        config = dataclasses.replace(config, seed=self._config.seed)
        if config not in self._networks:
            _ = config.sampler_in_effect  # which refuses a sampler that a few-step model does not take
            self._networks[config] = {
                expert: Network(with_branches_apart(own if run or not expert else for_pretrained(own)), training=False)
                for expert, (run, own) in sampling_sources(self._run, config).items()
            }
        return self._networks[config]

    def _unload(self) -> None:
        if not self._loaded:
            return
        expert, parameters = self._loaded.popitem()
        if not self.is_reused or expert in self._parked or jax.process_count() > 1:
            return
        room = host_memory() - psutil.Process().memory_info().rss
        if 2 * sum(x.nbytes for x in jax.tree.leaves(parameters.weights)) < room:
            self._parked[expert] = _Parked.of(parameters)
        else:
            _logger.info("the host has no room to keep the %s-noise expert, so each video reads it again", expert)
