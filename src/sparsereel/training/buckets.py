"""Trains on videos of several sizes. Each size has its own network, compiled once, and they share one state."""

import math

import numpy as np

from sparsereel.config.run import RunConfig
from sparsereel.data.batches import Dataset
from sparsereel.data.buckets import Size
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.state import TrainState
from sparsereel.errors import InputError
from sparsereel.planning.remat import with_remat_here


class BucketNetworks:
    """Holds a network for each bucket. Between steps, the state has the plan of `base`, of the config's own size."""

    def __init__(self, config: RunConfig, dataset: Dataset) -> None:
        self.config = config
        self._dataset = dataset
        self.base = Network(with_remat_here(config))
        self._by_size = {Size.of(config.data): self.base}
        sizes = {*dataset.buckets, *map(dataset.size_of, dataset.held_out_clips)}
        if config.built_objective.carries and (others := dataset.buckets.keys() - self._by_size.keys()):
            raise InputError(
                f"this objective carries videos from step to step, so all must be {Size.of(config.data)}, and some are "
                f"{min(others)}. Set data.aspect_ratios and data.frame_buckets to (), and leave out any stills"
            )
        for size in sorted(sizes - self._by_size.keys()):
            try:
                self._by_size[size] = Network(with_remat_here(config.changed(size.settings)))
            except InputError as error:
                raise InputError(f"in the bucket {size}, from data.aspect_ratios or frame_buckets: {error}") from error
        self.largest = max(map(self.at, sizes), key=lambda network: network.tokens)
        # Short clips and stills are far less sparse than the long ones that take the time, so they set no budgets.
        tokens = np.sort([self.at(dataset.size_of(clip)).tokens for clip in dataset.training_clips])
        self._fewest_profiled = math.ceil(tokens[np.searchsorted(tokens.cumsum(), tokens.sum() / 2)] / 2)

    def at(self, size: Size) -> Network:
        return self._by_size[size]

    def of_step(self, step: int) -> Network:
        return self.at(self._dataset.training_size(self.config.seed, step))

    def is_typical(self, step: int) -> bool:
        """Returns whether this step's video is long enough for its attention to set the run's budgets."""
        return self.of_step(step).tokens >= self._fewest_profiled

    def parameters(self, state: TrainState, network: Network, *, averaged: bool = False) -> Parameters:
        """Returns the parameters as they stand after the state's step, for one of the networks."""
        pattern = self.config.schedule.as_trained(state.step, state.measured, network.dispatcher)
        return self._entered(state, network).parameters(pattern, averaged=averaged)

    def enter_step(self, state: TrainState) -> TrainState:
        """Returns the state with the parallel plan of the next step's bucket."""
        return self._entered(self._with_due_plans_dropped(state), self.of_step(state.step + 1))

    def leave_step(self, before: TrainState, after: TrainState) -> TrainState:
        """Returns the state `after` a step with the parallel plan of the base network again."""
        network, before = self.of_step(after.step), self._with_due_plans_dropped(before)
        others = dict(before.bucket_plans or {})
        if network is self.base:
            return after._replace(bucket_plans=others or None)
        if after.plan is not None:
            others[_name(network)] = after.plan
        return after._replace(plan=before.plan, bucket_plans=others or None)

    def _with_due_plans_dropped(self, state: TrainState) -> TrainState:
        """Drops the buckets' parallel plans when it is time to plan again. Each makes a new one at its next turn."""
        if len(self._by_size) == 1 or state.step % self.config.parallel.replan_every:
            return state
        return state._replace(plan=state.plan if self.of_step(state.step + 1) is self.base else None, bucket_plans=None)

    def _entered(self, state: TrainState, network: Network) -> TrainState:
        if network is self.base:
            return state
        return state._replace(plan=(state.bucket_plans or {}).get(_name(network)))

    def profiled_steps(self, state: TrainState) -> range:
        """Returns the steps whose profiles the next step takes, if any are due: its own, and any that were put off."""
        first = step = state.step + 1
        if not self.is_typical(step):
            return range(0)
        while first > 1 and not self.is_typical(first - 1):
            first -= 1
        return range(first, step + 1)


def _name(network: Network) -> str:
    return str(Size.of(network.config.data))
