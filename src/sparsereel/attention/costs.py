"""Gives the parts from which attention kinds model their time and memory."""

import math

from sparsereel.geometry.token_order import Grid
from sparsereel.parallel import ClusterConfig
from sparsereel.parallel.costs import Cost, Workload

# What the backward pass of listed attention holds at once, in arrays as large as its queries.
LISTED_ARRAYS = 8
_TRIPS = 3  # forward, recomputed, and as gradients
# A depthwise convolution cannot use the tensor cores, so its FLOPs take this many times as long as a matrix product's.
# With the next figure, it matches a profile of a deformable step on an H100.
_CONVOLUTION_SLOWDOWN = 16
_REORDERING_TAPS = 100  # Putting its input and output in the grid's order and back takes as long as so many more taps.


def video_bytes(work: Workload) -> int:
    """Returns the size of the whole video's queries, keys or values."""
    return work.padded_tiles * work.heads * work.tile_bytes


def head_share(work: Workload) -> float:
    """Returns the share of the heads that each device holds, once they are spread evenly."""
    return math.ceil(work.heads / work.devices) / work.heads


def spreading_cost(work: Workload, cluster: ClusterConfig, arrays: int, working_bytes: float = 0) -> Cost:
    """Returns the cost of trading so many arrays between a share of the tokens and a share of the heads."""
    return gathering_cost(work, cluster, arrays * head_share(work), working_bytes)


def gathering_cost(work: Workload, cluster: ClusterConfig, arrays: float, working_bytes: float = 0) -> Cost:
    """Returns the cost of gathering so many arrays of the whole video onto every device."""
    sent = _TRIPS * arrays * video_bytes(work) * (1 - 1 / work.devices)
    within_node = work.devices <= cluster.devices_per_node
    seconds = sent / (1e9 * (cluster.link_gb_per_second if within_node else cluster.network_gb_per_second))
    return Cost(seconds, 0, sent, 0, working_bytes)


def attending_cost(work: Workload, cluster: ClusterConfig, density: float, saved: float, working: float) -> Cost:
    """Returns the cost of the kernels, forward and backward, for this share of the whole video's scores."""
    flops = 12 * work.samples * work.tokens**2 * work.heads * work.head_dim * density
    return Cost(flops / (1e12 * cluster.attention_tflops), 1, 0, work.keeps_output * saved, working)


def convolving_cost(work: Workload, cluster: ClusterConfig, sides: Grid) -> Cost:
    """Returns the time of a depthwise convolution whose kernel has these sides, with the channels shared out."""
    values = work.samples * work.tokens * work.heads * work.head_dim / work.devices
    # Each tap is a multiplication and an addition: forward, recomputed, and for both gradients.
    flops = 8 * values * (math.prod(sides) + _REORDERING_TAPS)
    return Cost(_CONVOLUTION_SLOWDOWN * flops / (1e12 * cluster.matmul_tflops), 0, 0, 0, 0)


def estimated_cost(work: Workload, cluster: ClusterConfig, density: float, *, is_shared: bool) -> Cost:
    """Returns the cost of listed attention at this density, with its queries shared out or repeated on each device."""
    whole = video_bytes(work)
    if not is_shared:
        return total(
            gathering_cost(work, cluster, 3), attending_cost(work, cluster, density, whole, LISTED_ARRAYS * whole)
        )
    own = whole // work.devices
    working = LISTED_ARRAYS * own + 5 * whole * (work.devices > 1)
    return total(gathering_cost(work, cluster, 2), attending_cost(work, cluster, density / work.devices, own, working))


def total(*costs: Cost) -> Cost:
    return Cost(*(float(sum(figures)) for figures in zip(*costs, strict=True)))
