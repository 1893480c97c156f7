"""Gives each device the tiles that read one another, so that few keys need travel (dependency-aware placement).

A net is one key tile of one head and layer, with the query tiles that read it. The tile is sent once to every other
device that the net touches, so this is a balanced partition of a hypergraph.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from pallas_kernels import TILE
from pallas_kernels.shapes import Float, Int
from pallas_kernels.tiles import count_runs
from sparsereel.geometry.token_order import Grid, token_positions
from sparsereel.parallel.selections import Selections

type _Nets = Float[np.ndarray, "padded_tiles nets"]  # 1 for a net's key tile and its readers
type _Assignment = Int[np.ndarray, "devices tiles"]

_MOST_PINS = 2**24  # bounds the time: larger recordings are sampled
_FEWEST_NETS_A_TILE = 4  # with fewer in the sample, swaps would follow its noise
_CANDIDATES = 16
_MOST_SWEEPS = 4
# A device with n readers in a net costs 1 - softness^n. Only 0 is the true cost, but it is flat nearly everywhere.
_SOFTNESS = (0.8, 0.5, 0.0)
_WORTH_MOVING = 0.98


def default_placement(tokens: int, devices: int) -> tuple[int, ...]:
    """Returns the tiles in the model's own order, in which each device gets a compact region."""
    return tuple(range(devices * count_runs(count_runs(tokens), devices)))


def frame_placement(grid: Grid, devices: int, stretch: int = 1) -> tuple[int, ...]:
    """Returns the placement that gives each device consecutive frames, as nearly as whole tiles allow."""
    return tuple(np.lexsort(_tile_centres(grid, devices, stretch).T[::-1]).tolist())


def place_tiles(
    layers: Sequence[Selections], grid: Grid, devices: int, current: Sequence[int], stretch: int = 1
) -> tuple[int, ...]:
    """Returns the best of several placements, each improved by swaps. `current` stays unless one is clearly better."""
    columns = _bisect(np.arange(len(current)), _tile_centres(grid, devices, stretch)[:, 1:], devices)
    frames = frame_placement(grid, devices, stretch)
    choices = [np.reshape(order, (devices, -1)) for order in (current, columns, frames)]
    if _FEWEST_NETS_A_TILE * len(current) ** 2 <= _MOST_PINS:
        nets = _sample_nets(layers, len(current))
        choices += [_improve(start, nets) for start in choices]
    carried = [sum(_carried(assignment, layer) for layer in layers) for assignment in choices]
    if min(carried) >= _WORTH_MOVING * carried[0]:
        return tuple(current)
    return tuple(np.sort(choices[np.argmin(carried)]).ravel().tolist())


def _tile_centres(grid: Grid, devices: int, stretch: int) -> Float[np.ndarray, "padded_tiles 3"]:
    positions = token_positions(grid, stretch)
    padding = len(default_placement(len(positions), devices)) * TILE - len(positions)
    return np.pad(positions, ((0, padding), (0, 0)), mode="edge").reshape(-1, TILE, 3).mean(axis=1)


def _bisect(tiles: Int[np.ndarray, " tiles"], centres: Float[np.ndarray, "_ axes"], devices: int) -> np.ndarray:
    """Orders the tiles by cutting them in two along their widest axis, until each device has a part."""
    if devices == 1:
        return tiles
    own = centres[tiles]
    tiles, first = tiles[np.lexsort(own.T[np.argsort(np.ptp(own, axis=0), kind="stable")])], devices // 2
    cut = len(tiles) // devices * first
    return np.concatenate([_bisect(tiles[:cut], centres, first), _bisect(tiles[cut:], centres, devices - first)])


def _sample_nets(layers: Sequence[Selections], padded_tiles: int) -> _Nets:
    rng, pins, keys = np.random.default_rng(0), [], []
    for layer in layers:
        samples, heads, tiles, _ = layer.shape
        count = min(samples * heads * tiles, max(1, _MOST_PINS // (padded_tiles * len(layers))))
        sample, head, key = np.unravel_index(rng.choice(samples * heads * tiles, count, replace=False), layer.shape[:3])
        pins.append(layer[sample, head, :, key // 8] >> (7 - key[:, None] % 8).astype(np.uint8) & 1)
        keys.append(key)
    nets = np.pad(np.concatenate(pins).T, ((0, padded_tiles - tiles), (0, 0))).astype(np.float32, order="C")
    nets[np.concatenate(keys), np.arange(nets.shape[1])] = 1
    return nets


def _carried(assignment: _Assignment, layer: Selections) -> int:
    """Returns how many tiles a sequence-wise exchange would carry."""
    read = np.stack(
        [np.bitwise_or.reduce(layer[:, :, own[own < layer.shape[2]]], axis=2) for own in assignment], axis=2
    )
    by_owner = np.unpackbits(read, axis=-1, count=assignment.size)[..., assignment]
    wanted = by_owner.sum(axis=(0, 1, -1))  # [readers, owners]
    return int(wanted.sum() - wanted.trace())


def _improve(start: _Assignment, nets: _Nets) -> _Assignment:
    assignment = start.copy()
    for softness in _SOFTNESS:
        for _ in range(_MOST_SWEEPS):
            if not sum(_swap_tiles(*pair, nets, softness) for pair in itertools.combinations(assignment, 2)):
                break
    return assignment


def _swap_tiles(left: Int[np.ndarray, " tiles"], right: Int[np.ndarray, " tiles"], nets: _Nets, softness: float) -> int:
    """Makes the best swap between two devices, in place, for as long as one gains. Returns how many it made."""
    pins = nets[np.stack([left, right])]
    readers, powers = pins.sum(axis=1), (softness ** np.arange(len(left) + 1)).astype(np.float32)
    for swaps in range(len(left)):
        saved, added = (powers[np.maximum(readers - n, 0).astype(int)] for n in (1, 0))
        gains = np.matmul(pins, (saved - added[::-1])[..., None])[..., 0]
        ours, theirs = np.argsort(-gains)[:, :_CANDIDATES]
        shared = (pins[0, ours] * (saved - added).sum(axis=0)) @ pins[1, theirs].T  # a net of both does not change
        both = gains[0, ours, None] + gains[1, theirs] - shared
        if both.max() < 0.5:
            return swaps
        row, column = np.unravel_index(both.argmax(), both.shape)
        a, b = ours[row], theirs[column]
        left[a], right[b] = right[b], left[a]
        readers += [pins[1, b] - pins[0, a], pins[0, a] - pins[1, b]]
        pins[[0, 1], [a, b]] = pins[[1, 0], [b, a]]
    return len(left)
