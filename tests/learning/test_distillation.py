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
