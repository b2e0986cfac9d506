"""The speed benchmark compares like with like. Nothing here is timed."""

import pytest

from benchmarks.speed.cases import METHODS, Case, gflop


@pytest.mark.parametrize(("width", "outputs"), [(400, 10), (1000, 100)])
def test_operations_are_counted_layer_by_layer(width, outputs):
    layers = [2 * 128 * a * b / 1e9 for a, b in [(1024, width), (width, width), (width, outputs)]]
    forward, to_weights, to_inputs = sum(layers), sum(layers), sum(layers[1:])
    gradient = forward + to_weights + to_inputs
    assert gflop("adam", width, outputs, None) == pytest.approx(gradient)
    assert gflop("gem", width, outputs, 256) == pytest.approx(3 * gradient)
    assert gflop("bcl", width, outputs, 256) == pytest.approx(2 * (3 * gradient + layers[0]))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.integration
def test_the_pytorch_baseline_takes_our_steps(method):
    from benchmarks.speed import agreement

    assert agreement.disagreement(Case("MLP400", method)) < agreement.TOLERANCE
