import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bcl_jax as bj

TWO = jnp.arange(10)[None] < 2


@pytest.mark.parametrize("temperature", [0.01, 2.0])
@pytest.mark.parametrize("divide", [False, True])
def test_distillation_ignores_masked_outputs(divide, temperature):
    def loss(student, teacher):
        return bj.distillation(
            student, teacher, TWO, TWO, temperature=temperature, divide_by_classes=divide
        )[0]

    teacher = temperature * jnp.log(jnp.array([[3.0, 1.0] + [9.0] * 8]))
    value, gradients = jax.value_and_grad(loss, (0, 1))(jnp.zeros((1, 10)), teacher)
    scale = temperature / (2 if divide else 1)
    np.testing.assert_allclose(value, scale * temperature * np.log(2), rtol=1e-5)
    np.testing.assert_allclose(
        gradients[0][0], scale * np.array([-0.25, 0.25] + [0] * 8), rtol=1e-5
    )
    np.testing.assert_array_equal(gradients[1], 0)


def test_the_logit_distance_ignores_masked_outputs():
    stored = jnp.arange(10.0)[None]
    value, gradient = jax.value_and_grad(lambda z: bj.logit_distance(z, stored, TWO)[0])(0 * stored)
    assert value == 0.5
    assert gradient[0].tolist() == [0, -1] + [0] * 8


def layers(seed):
    rng = np.random.default_rng(seed)
    return tuple(rng.normal(size=shape).astype(np.float32) for shape in [(4, 5), (4, 2, 2, 3)])


def test_feature_distillation_is_each_layers_distance_over_its_mean_size():
    student, teacher, weight = layers(0), layers(1), np.float32([1, 3, 0, 1])
    flat = [(h.reshape(4, -1), t.reshape(4, -1)) for h, t in zip(student, teacher, strict=True)]
    expected = sum(
        ((h - t) ** 2).sum(1) / np.average((t**2).sum(1), weights=weight) for h, t in flat
    )
    found = bj.feature_distillation(student, teacher, weight=weight)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    # A layer's scale does not matter.
    scaled = [{"a": 100 * first, "b": second} for first, second in (student, teacher)]
    np.testing.assert_allclose(bj.feature_distillation(*scaled, weight=weight), found, rtol=1e-5)


def test_no_gradient_reaches_the_teachers_features():
    total = jax.grad(lambda *sides: bj.feature_distillation(*sides).sum(), (0, 1))
    student, teacher = total(layers(0), layers(1))
    assert all(layer.all() for layer in student)
    assert not any(layer.any() for layer in teacher)


@pytest.mark.parametrize(("teacher", "weight"), [(0.0, 1.0), (1.0, 0.0)])
def test_a_dead_layer_or_an_empty_batch_counts_for_nothing(teacher, weight):
    def loss(h):
        return bj.feature_distillation(h, jnp.full((2, 3), teacher), weight=jnp.full(2, weight))

    value, gradient = jax.value_and_grad(lambda h: loss(h).sum())(jnp.full((2, 3), 2.0))
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_features_are_summed_in_full_precision(dtype):
    teacher = jnp.full((2, 1000), 300, dtype)
    found = bj.feature_distillation(2 * teacher, teacher, weight=np.array([True, True]))
    np.testing.assert_allclose(found, 1, rtol=1e-5)


def test_feature_distillation_needs_features():
    with pytest.raises(bj.UserError, match="at least one layer"):
        bj.feature_distillation((), ())
