"""sparsereel plan --config=dit_105b

This is Wan's architecture at 105B weights, the size that MegaSlide-DiT aimed at, streamed through one H200 from 1.5 TB
of host memory. It has never been run: its plan is a projection.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import wan_1_3b


def get_config() -> ConfigDict:
    config = wan_1_3b.get_config()
    config.model.update(layers=43, heads=96, ffn_dim=49152)
    config.offload.mode = "stream"
    config.optimizer.update(state="compact", clip_rule="early")
    config.cluster.update(memory_gb=141.0, host_memory_gb=1500.0)
    config.sparsity.update(tolerance=0.0, dense_finish=0.0)  # It has no pretrained weights to stay close to.
    return config
