"""Mean pooling and the oracle, against their definitions in NumPy."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

from sparsereel.analysis import read_metrics
from sparsereel.runs.exports.predictor_file import read_predictors, write_predictors
from sparsereel.runs.workdir import Workdir
from sparsereel.sparsity.attention import SparseOptions, listed_attention
from sparsereel.sparsity.predictor import RULES, Predictor
from sparsereel.sparsity.rules import AttentionInputs, SelectionContext
from sparsereel.training import sample, train
from tests.training.setups import needs_eight_devices, smoke

TOKENS, DIM = 300, 8  # the last tile and the last granule are partial


def runs(x, length):
    return np.split(x, range(length, len(x), length))


def pooled_ranking(q, k, granule):
    return np.array([q.mean(0) @ keys.mean(0) / DIM**0.5 + np.log(len(keys)) for keys in runs(k, granule)])


def exact_ranking(q, k, granule):
    return np.array([part.sum() for part in runs(softmax(q @ k.T / DIM**0.5, axis=-1).mean(0), granule)])


@pytest.mark.parametrize(("kind", "ranking"), [("pooled", pooled_ranking), ("oracle", exact_ranking)])
@pytest.mark.parametrize(("granule", "budgets"), [(128, (1, 2)), (32, (3, 10))])
def test_a_tile_attends_to_the_granules_that_the_definition_ranks_highest(kind, ranking, granule, budgets):
    q, k, v = 2 * np.random.default_rng(0).standard_normal((3, 1, TOKENS, 2, DIM), np.float32)
    plan = SparseOptions("xla", granule, slots=-(-TOKENS // granule))
    predictor = Predictor(
        RULES[kind](), {}, SelectionContext(budgets=np.array(budgets), slots=plan.slots, granule=granule)
    )
    got = jax.jit(lambda x: listed_attention(*x[:3], predictor.select(x)[0], plan))(AttentionInputs(q, k, v, None))
    for head, budget in enumerate(budgets):
        keys, values, want = k[0, :, head], v[0, :, head], []
        for tile in runs(q[0, :, head], 128):
            read = np.isin(np.arange(TOKENS) // granule, np.argsort(-ranking(tile, keys, granule))[:budget])
            want.append(softmax(tile @ keys[read].T / DIM**0.5, axis=-1) @ values[read])
        np.testing.assert_allclose(got[0, :, head], np.concatenate(want), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pooled", "oracle"])
def test_a_run_with_nothing_to_learn_resumes_samples_and_hands_its_profile_on(tmp_path, kind):
    settings = {"predictor__kind": kind, "validation__sample_every": 0, "sparsity__profile_every_sparse": 1}
    for steps in (3, 5):
        train(config := smoke(steps=steps, **settings), tmp_path)
    last = read_metrics(tmp_path)[-1]
    assert (last["step"], last["density"], last["skipped_steps"]) == (5, 0.5, 0)
    assert (last["layer_recall"] == [1] * 4) == (kind == "oracle")
    assert sample(tmp_path, "a cockatoo").std() > 0
    write_predictors(
        file := tmp_path / "p.safetensors", config, *Workdir(tmp_path).saved_weights().predictors(), 5, "run"
    )
    predictors, measured = read_predictors(smoke(predictor__init_from=file, **settings))
    assert len(predictors) == 4 and measured.switch_step and measured.profiles


@pytest.mark.slow
@needs_eight_devices
@pytest.mark.parametrize("kind", ["pooled", "oracle"])
def test_they_choose_alike_on_a_mesh(tmp_path, kind):
    settings = {"predictor__kind": kind, "sparsity__granule": 32, "data__frames": 7, "sparsity__switch_step": 1}
    settings |= {"steps": 3, "validation__sample_every": 0, "validation__every": 0, "checkpoint__every": 0}
    train(smoke(**settings), tmp_path / "one")
    train(smoke(mesh__context=2, parallel__strategy="sequence", **settings), tmp_path / "two")
    one, two = ([(row["grad_norm"], row["mass_kept"]) for row in read_metrics(tmp_path / n)] for n in ("one", "two"))
    np.testing.assert_allclose(two, one, rtol=1e-4)
