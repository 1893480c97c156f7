"""Makes what a run is judged by as it trains: the held-out loss, and sample videos."""

import math
import time

import jax
import numpy as np

from pallas_kernels.shapes import Array, Float
from sparsereel.config.run import RunConfig
from sparsereel.data.batches import Batch, Dataset
from sparsereel.data.video.writer import write_sample
from sparsereel.diffusion.flow import Noise, fixed_noise, flow_loss
from sparsereel.encoders.running import Encoders
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.state import TrainState
from sparsereel.errors import InputError
from sparsereel.files import write_json
from sparsereel.objectives.flow import noisy_inputs
from sparsereel.parallel.mesh import BY_SAMPLE
from sparsereel.parallel.processes import barrier, decided_by_leader, is_leader
from sparsereel.runs.metrics import MetricsLog
from sparsereel.runs.workdir import Workdir
from sparsereel.runs.writers import SampleVideo
from sparsereel.sampling.denoising import generate, random_noise, to_frames, try_decoding, vae_of
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.objective_calls import at_tokens
from sparsereel.training.stopping import reading_data

_DEFAULT_PROMPTS = 2


def validation_metrics(networks: BucketNetworks, state: TrainState, dataset: Dataset) -> dict[str, float]:
    """Returns the held-out loss and, for a model with DSV layers, that of the same weights under dense attention."""
    loss = validation_loss(networks, state, dataset)
    if not state.predictors:
        return {"validation_loss": loss}
    is_sparse = networks.parameters(state, networks.largest).pattern.is_sparse.any()
    dense = validation_loss(networks, state, dataset, dense=True) if is_sparse else loss
    return {"validation_loss": loss, "dense_validation_loss": dense}


def validation_loss(networks: BucketNetworks, state: TrainState, dataset: Dataset, *, dense: bool = False) -> float:
    """Returns the held-out loss, on the same crops, noise levels and noise at every step and in every run."""
    config = networks.base.config
    count, size = config.validation.batches * config.data.batch_size, config.micro_batch_size
    noise, losses = fixed_noise(count, config.flow.shift, config.model.level_range), []
    for first in range(0, count, size):
        network = networks.at(dataset.size_of(dataset.validation_clip(first)))
        parameters = networks.parameters(state, network, averaged=True)
        parameters = parameters.only_dsv_dense() if dense else parameters
        with reading_data():
            own = dataset.validation_batch(range(first, first + size)[network.mesh.local_rows(size, BY_SAMPLE)])
        batch = network.mesh.from_local_rows(own, size, BY_SAMPLE)
        own_noise = Noise(*(field[first : first + size] for field in noise))
        losses.append(held_out_loss(network, parameters, batch, own_noise))
    return float(np.mean(jax.device_get(losses)))


def held_out_loss(network: Network, parameters: Parameters, batch: Batch, noise: Noise) -> Float[Array, ""]:
    """Returns the mean squared error of the velocity, whatever the objective."""
    inputs, velocity = noisy_inputs(network.model.config, batch, noise)
    prediction, _ = network.predict(parameters, inputs)
    tokens = network.predicted_tokens(inputs)
    return flow_loss(at_tokens(prediction, tokens), at_tokens(velocity, tokens))


class Samples:
    """Makes the validation videos. The VAE is on the device only while it decodes them, between steps."""

    def __init__(self, config: RunConfig, dataset: Dataset, folder: Workdir) -> None:
        """Encodes any new prompts, which should happen before the weights take the device."""
        self._config, self._dataset, self._folder = config, dataset, folder
        self._prompts = config.validation.prompts or [c.caption for c in dataset.training_clips[:_DEFAULT_PROMPTS]]
        self._of_teacher: dict[int, np.ndarray] = {}
        if config.built_objective.teacher_passes > 1:
            negative = [config.objective.negative_prompt]
            dataset.texts.add(negative, config.encoded_data.text_encoder, Encoders(reserved=math.inf))
        if not (config.validation.sample_every or self.has_teacher):
            return
        try:
            texts = [*self._prompts, config.sampler.negative_prompt]
            dataset.texts.add(texts, config.encoded_data.text_encoder, Encoders(reserved=math.inf))
            _ = config.validation.sample_every and vae_of(config)
        except InputError as error:
            raise InputError(f"{error}. Or set validation.sample_every=0, and train with no sample videos") from error

    @property
    def has_teacher(self) -> bool:
        """Whether the run validates against a teacher's samples. One expert cannot make a whole sample."""
        return bool(
            self._config.objective.few_steps and self._config.validation.every and not self._config.model.expert
        )

    def teacher_distance(self, networks: BucketNetworks, state: TrainState) -> float:
        """Returns the relative error of the student's samples against the guided teacher's, from the same noise."""
        numbers = range(len(self._prompts))
        if not self._of_teacher:
            self._of_teacher = {n: self._generate(networks, state, n, as_teacher=True) for n in numbers}
        errors = [self._generate(networks, state, n) - self._of_teacher[n] for n in numbers]
        error, norm = (sum(np.square(x).sum(dtype=float) for x in own) for own in (errors, self._of_teacher.values()))
        return math.sqrt(error / norm)

    def write(self, networks: BucketNetworks, state: TrainState, log: MetricsLog | None) -> None:
        """Writes each prompt's video, and hands it to any log."""
        encoders = Encoders()
        if is_leader():
            try_decoding(self._config, encoders)
        barrier()
        seconds = []
        for index, prompt in enumerate(self._prompts):
            started, video = time.perf_counter(), self._generate(networks, state, index)
            seconds.append(time.perf_counter() - started)
            if is_leader() and index:  # The first may have compiled.
                write_json(self._folder.sample_time_file, {"step": state.step, "seconds": min(seconds[1:])})
            if is_leader():
                frames, fps = to_frames(video, self._config, encoders), self._config.data.fps
                write_sample(
                    file := self._folder.sample_file(state.step, index), frames, fps=fps, prompt=prompt, seed=index
                )
                if log:
                    log.write_video(state.step, f"samples/{index}", SampleVideo(file, frames, fps, prompt))
            barrier()

    def are_written(self, step: int) -> bool:
        return decided_by_leader(lambda: len(self._folder.sample_files(step)) >= len(self._prompts))

    def _generate(
        self, networks: BucketNetworks, state: TrainState, index: int, *, as_teacher: bool = False
    ) -> np.ndarray:
        """Samples a prompt. A model that is given frames takes the training clips' in turn, each at its own size."""
        dataset = self._dataset
        clip = dataset.training_clips[index % len(dataset.training_clips)]
        network = networks.base if self._config.given_frames == "none" else networks.at(dataset.size_of(clip))
        schedule, attention = network.config.schedule, network.config.sampler.attention
        pattern = schedule.as_sampled(state.step, state.measured, network.dispatcher, attention)
        parameters = networks.parameters(state, network, averaged=True)._replace(pattern=pattern)
        if as_teacher and state.base:
            network, parameters = network.teacher, Parameters(state.base.weights)
        model, texts = (network, parameters), (self._prompts[index], network.config.sampler.negative_prompt)
        with reading_data():
            wanted, negative = (dataset.conditions(clip, text) for text in texts)
        return generate(network.config, lambda _: model, wanted, negative, random_noise(network, seed=index))
