"""The offsets that block matching finds, and the true ones of the motion set."""

import jax
import numpy as np
import pytest
from flax import nnx

from sparsereel.attention import LayerContext, TrueOffsets
from sparsereel.attention.matched import OffsetMatcher, match_scores
from sparsereel.data.words import encode_words
from sparsereel.geometry.token_order import from_grid
from sparsereel.model import ModelConfig
from sparsereel.sparsity.shard import WHOLE

MODEL = ModelConfig(heads=2, head_dim=12, vocabulary=512)


def matched(video, frames=3):
    matcher = OffsetMatcher(MODEL, frames, reach=6, rngs=nnx.Rngs(0))
    return np.asarray(jax.jit(lambda x: matcher(from_grid(x), video.shape[1:4], WHOLE))(video))


def test_the_scores_are_each_tiles_correlation_with_clamped_positions():
    features, other = np.random.default_rng(0).standard_normal((2, 1, 2, 11, 18, 3), np.float32)
    found = np.asarray(jax.jit(match_scores, static_argnums=2)(features, other, 2))
    assert found.shape == (1, 2, 2, 3, 5, 5)
    for i, j, down, right in np.ndindex(found.shape[2:]):
        moved = other[:, :, (np.arange(11) + down - 2).clip(0, 10)][:, :, :, (np.arange(18) + right - 2).clip(0, 17)]
        tile = (features * moved)[:, :, 8 * i : 8 * i + 8, 8 * j : 8 * j + 8].reshape(1, 2, -1)
        np.testing.assert_allclose(found[:, :, i, j, down, right], tile.sum(-1) / tile.shape[-1] ** 0.5, atol=1e-5)


@pytest.mark.parametrize(("frames", "velocity"), [(3, (5, -4)), (5, (-3, 2))])
def test_an_untrained_matcher_follows_a_noisy_pan(frames, velocity):
    rng, steps = np.random.default_rng(0), np.arange(frames) - frames // 2
    scene = rng.standard_normal((24, 24, MODEL.width), np.float32)
    video = np.stack([np.roll(scene, step * np.array(velocity), (0, 1)) for step in steps])[None]
    offsets = matched(video + rng.standard_normal(video.shape, np.float32), frames)
    errors = offsets[0, frames // 2] - np.outer(steps, velocity)
    np.testing.assert_allclose(errors[1, 1], 0, atol=0.01)
    assert not errors.round().any()  # even in a corner, where most of a tile's match has left the frame
    np.testing.assert_allclose(offsets[0, 0, :, :, :, 0], 0, atol=0.01)  # the window clamps to the frame itself


def test_a_tile_follows_its_own_motion_against_a_still_background():
    rng = np.random.default_rng(0)
    video = rng.standard_normal((1, 1, 24, 24, MODEL.width), np.float32).repeat(3, axis=1)
    video[0, 1, 8:16, 8:16] = video[0, 2, 12:20, 3:11] = rng.standard_normal((8, 8, MODEL.width))
    after = matched(video)[0, 1, :, :, 0, 2]
    np.testing.assert_allclose([after[1, 1], after[0, 2]], [(4, -5), (0, 0)], atol=0.01)


def test_the_true_offsets_are_the_captions_velocity():
    kind, captions = TrueOffsets((3, 7, 7), "tiled", False), ("squares moving southwest quickly", "a cat")
    words = np.stack([encode_words(caption, 8, MODEL.vocabulary) for caption in captions])
    context = LayerContext(grid=(3, 8, 16), kernel_options={}, words=words)
    named, unknown = np.asarray(kind.offsets(None, kind.module(MODEL, nnx.Rngs(0)), context))
    steps = np.array([(0, 0, 1), (-1, 0, 1), (-1, 0, 0)])
    assert named.shape == (3, 1, 2, 2, 3, 2) and not unknown.any()
    assert (named == steps[:, None, None, None, :, None] * np.array([6, -6])).all()
