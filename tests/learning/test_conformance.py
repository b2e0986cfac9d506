import jax.numpy as jnp
import optax
import pytest
import toys

import bcl_jax as bj

STREAM = bj.split_stream(toys.blobs(), 3)
PROBLEM = toys.problem_for(STREAM)
GOOD = bj.Learner(
    PROBLEM,
    init=lambda key: {"weights": PROBLEM.init(key), "seen": jnp.zeros(2, jnp.int32)},
    update=lambda state, *_: (state, {"loss": 0.0}),
    weights=lambda state: state["weights"],
)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"update": lambda s, *_: (s | {"seen": s["seen"] / 2}, {"loss": 0.0})},
            r"state\['seen'\] is int32\[2\] after init and float32\[2\] after update",
        ),
        (
            {"end_task": lambda s, *_: s | {"seen": jnp.tile(s["seen"], 2)}},
            r"state\['seen'\] is int32\[2\] after init and int32\[4\] after end_task",
        ),
        ({"end_task": lambda s, *_: s | {"new": 1.0}}, r"state\['new'\] is absent after init"),
        ({"update": lambda s, *_: s}, "must return the state and a dict"),
        ({"update": lambda s, batch, *_: (s, {"loss": batch.weight})}, r"'loss': \(7,\)"),
        ({"weights": lambda s: s["weights"].params}, "must give the model's Weights"),
    ],
)
def test_the_fault_is_named(change, message):
    bj.check_learner(GOOD, STREAM)
    with pytest.raises(bj.UserError, match=message):
        bj.check_learner(GOOD._replace(**change), STREAM)


def test_a_factory_that_returns_no_learner():
    with pytest.raises(bj.UserError, match="must return a Learner"):
        bj.Recipe(method=lambda problem, optimizer: optax.sgd(1)).fit(STREAM)
