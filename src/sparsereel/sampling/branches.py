"""Gives each branch of guidance its own half of the devices."""

from sparsereel.config.run import RunConfig


def with_branches_apart(config: RunConfig) -> RunConfig:
    """Returns the config with half of `mesh.context` for each branch, or as it is if that does not apply.

    Each device has as much to compute either way, and trades one sample's keys with fewer others, or with none.
    It takes guidance, an even `mesh.context` and no data axis. A chosen `parallel.strategy` keeps the whole axis.
    """
    mesh, sampler = config.mesh, config.sampler_in_effect
    guidance = sampler.low_noise_guidance if config.model.expert == "low" else sampler.guidance
    if guidance == 1 or mesh.data > 1 or mesh.context % 2 or config.parallel.strategy != "auto":
        return config
    # Sampling reads no batch size, but a config's must divide by its data axis.
    batch_size = 2 * config.data.batch_size
    return config.changed({"mesh.data": 2, "mesh.context": mesh.context // 2, "data.batch_size": batch_size})
