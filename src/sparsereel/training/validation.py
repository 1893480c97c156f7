"""What a run is judged by as it trains: the held-out loss, and sample videos."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import jax
import numpy as np

from sparsereel.data import write_video
from sparsereel.data.batches import Dataset
from sparsereel.diffusion.flow import Noise, fixed_noise
from sparsereel.encoders.worker import Worker
from sparsereel.errors import InputError
from sparsereel.parallel.mesh import BY_SAMPLE
from sparsereel.parallel.processes import decided_by_leader, is_leader, meet
from sparsereel.training.buckets import Networks
from sparsereel.training.config import RunConfig
from sparsereel.training.generation import generate, random_noise, to_frames, vae_of
from sparsereel.training.network import Network, Parameters
from sparsereel.training.state import TrainState
from sparsereel.training.workdir import Workdir

_DEFAULT_PROMPTS = 2


def validation_loss(networks: Networks, state: TrainState, dataset: Dataset) -> float:
    """The loss on the same crops, noise levels and noise at every step and in every run."""
    config = networks.home.config
    count, size = config.validation.batches * config.data.batch_size, config.micro_batch_size
    noise, losses = fixed_noise(count, config.flow.shift), []
    grown: dict[Network, Parameters] = {}  # with the room that earlier batches added to their plans
    for first in range(0, count, size):
        network = networks.at(dataset.size_of(dataset.validation_clip(first)))
        parameters = grown.get(network) or networks.parameters(state, network, averaged=True)
        own = dataset.validation_batch(range(first, first + size)[network.mesh.local_rows(size, BY_SAMPLE)])
        batch = network.mesh.from_local_rows(own, size, BY_SAMPLE)
        loss, plan = network.loss(parameters, batch, Noise(*(field[first : first + size] for field in noise)))
        losses.append(loss)
        grown[network] = parameters._replace(plan=plan)
    return float(np.mean(jax.device_get(losses)))


class Samples:
    """Latents are decoded on the CPU beside training, since JAX has the GPU. Leaving the block waits for that."""

    def __init__(self, config: RunConfig, dataset: Dataset, folder: Workdir) -> None:
        """It encodes any new prompts, so make it before JAX takes the GPU."""
        self._fps, self._texts, self._folder, self._vae = config.data.fps, dataset.texts, folder, None
        self._prompts = config.validation.prompts or [c.caption for c in dataset.training_clips[:_DEFAULT_PROMPTS]]
        self._pool, self._worker = ThreadPoolExecutor(1), Worker(use_gpu=False)
        self._pending: list[Future[None]] = []
        if not config.validation.sample_every:
            return
        try:
            self._texts.add([*self._prompts, config.sampler.negative_prompt], config.encoded_data.text_encoder)
            self._vae = vae_of(config)
        except InputError as error:
            raise InputError(f"{error}. Or set validation.sample_every=0, and train with no sample videos") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._worker:
            self._pool.shutdown(wait=kind is None, cancel_futures=kind is not None)
        if kind is None:
            self._raise_failures()
            meet()

    def write(self, network: Network, parameters: Parameters, step: int) -> None:
        self._raise_failures()
        for index, prompt in enumerate(self._prompts):
            video = generate(network, parameters, self._texts, prompt, random_noise(network, seed=index))
            if is_leader():
                self._pending.append(self._pool.submit(self._save, video, self._folder.sample_file(step, index)))

    def are_written(self, step: int) -> bool:
        return decided_by_leader(lambda: len(self._folder.sample_files(step)) >= len(self._prompts))

    def _save(self, video: np.ndarray, path: Path) -> None:
        write_video(path, to_frames(video, self._vae, self._worker), fps=self._fps)

    def _raise_failures(self) -> None:
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()
