"""Turns the tiles' shape, and their placement on devices, into the arrays that the compiled programs take.

Inputs and predictions are always in the model's order. Stretched tiles are a matter for the layers alone.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tokenwise.operands import Rotary
from sparsereel.conditions import Conditions
from sparsereel.geometry.rotary import rotary_at
from sparsereel.geometry.token_order import Grid, stretched_order, token_positions
from sparsereel.model.blocks import ModelInputs
from sparsereel.parallel.mesh import BY_TOKEN, SHARED, DeviceMesh
from sparsereel.sparsity.head_orders import HeadOrders, order_tables


class Layout(NamedTuple):
    placement: Int[Array, " tiles"] | None  # None where each device has whole videos
    rotary: Rotary
    order: Int[Array, " N"] | None = None  # each token's place in the model's order, if the tiles are stretched
    inverse: Int[Array, " N"] | None = None

    def entering(self, inputs: ModelInputs) -> ModelInputs:
        """Returns the inputs with their tokens in the layers' order."""
        if self.order is None:
            return inputs
        per_token = inputs.tokens, inputs.conditions.per_token, inputs.timestep_index
        tokens, conditions, index = _gathered(per_token, self.order)
        return ModelInputs(tokens, inputs.timesteps, Conditions(inputs.conditions.per_sample, conditions), index)

    def leaving(self, prediction: Float[Array, "B N P"]) -> Float[Array, "B N P"]:
        """Returns the prediction in the model's order."""
        return prediction if self.inverse is None else _gathered(prediction, self.inverse)

    def returning(self, d_prediction: Float[Array, "B N P"]) -> Float[Array, "B N P"]:
        """Returns the prediction's gradient in the layers' order."""
        return d_prediction if self.order is None else _gathered(d_prediction, self.order)


def lay_out(mesh: DeviceMesh, grid: Grid, head_dim: int, placement: tuple[int, ...] | None, stretch: int) -> Layout:
    tokens, tiles = np.arange(math.prod(grid)), None
    if placement is not None:
        tiles = mesh.from_local_rows(np.array(placement, np.int32), len(placement), SHARED)
        tokens = np.minimum(TILE * np.array(placement)[:, None] + np.arange(TILE), tokens[-1]).ravel()
    rotary = rotary_at(token_positions(grid, stretch)[tokens[mesh.local_rows(len(tokens), BY_TOKEN)]], head_dim)
    rotary = mesh.from_local_rows(rotary, len(tokens), BY_TOKEN)
    if stretch == 1:
        return Layout(tiles, rotary)
    order = stretched_order(grid, stretch)
    return Layout(tiles, rotary, *mesh.from_local_rows((order, np.argsort(order)), len(order), SHARED))


def head_orders(mesh: DeviceMesh, grid: Grid, stretches: tuple[float, ...], held: int) -> HeadOrders:
    """Returns, on the devices, the orders with these stretches for layers that hold their tokens with `held`."""
    return mesh.from_local_rows(order_tables(grid, stretches, held), len(stretches), SHARED)


@jax.jit
def _gathered[T](per_token: T, order: Int[Array, " N"]) -> T:
    return jax.tree.map(lambda x: x[:, order], per_token)
