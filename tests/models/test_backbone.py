"""A pretrained transformer in JAX. PyTorch is the reference for features and gradients."""

import dataclasses
import functools
import shutil

import jax
import numpy as np
import optax
import pytest
import tiny_models
import toys

import bcl_jax as bj
from bcl_jax.models import backbone
from bcl_jax.models.network import Shifted
from bcl_jax.sources.encoders import model_of
from bcl_jax.sources.pairs import Reading
from bcl_jax.sources.pretrained import Pretrained
from bcl_jax.sources.reading import stored_inputs
from bcl_jax.training.compiling import trace

pytestmark = pytest.mark.integration
TEXTS, LABELS = toys.texts()
IMAGES = np.random.default_rng(0).integers(0, 256, (len(TEXTS), 24, 30, 3), np.uint8)
KEY = jax.random.key(0)


def set_up(folder, raw=TEXTS, image_size=None, **settings):
    encoder = bj.Encoder(folder, features=False, image_size=image_size)
    data = bj.Dataset((raw, LABELS), (raw, LABELS), encoder=encoder)
    model = functools.partial(bj.Backbone, encoder=encoder, **settings)
    return bj.Recipe(model), bj.split_stream(data, 2), data.test.x


def features_of(recipe, stream, x):
    problem = recipe.problem(stream)
    return jax.jit(lambda: problem.features(problem.init(KEY), problem.inputs(x))[2][-1])()


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        *((kind, None) for kind in ("bert", "roberta", "modernbert", "vit", "registers", "beit")),
        *(("vit", 8), ("dinov2", 12), ("vit_mae", 8), ("clip_tower", 8), ("siglip_tower", None)),
    ],
)
def test_its_features_are_the_references(model, kind, size):
    raw = [*TEXTS[1:], "cat"] if "bert" in kind else IMAGES
    features = features_of(*set_up(model(kind), raw, size, rank=2))
    np.testing.assert_allclose(features, bj.Encoder(model(kind), image_size=size)(raw), atol=1e-4)


def test_it_has_the_stages_and_settings_of_a_sentence_transformer(model, tmp_path):
    prompt = {"prompts": {"pet": "my "}, "default_prompt_name": "pet"}
    stages = {"pooling": "max", "dense": True, "normalize": True, "truncate_dim": 7}
    folder = tiny_models.with_stages(model("bert"), tmp_path, **stages, **prompt)
    np.testing.assert_allclose(features_of(*set_up(folder)), bj.Encoder(folder)(TEXTS), atol=1e-4)


def test_a_model_whose_features_differ_in_jax_is_refused(model, tmp_path):
    prompt = {"prompts": {"pet": "my "}, "default_prompt_name": "pet", "include_prompt": False}
    with pytest.raises(bj.UserError, match="differ from PyTorch's"):
        features_of(*set_up(tiny_models.with_stages(model("bert"), tmp_path, **prompt)))


def test_the_probe_finds_what_only_a_padded_row_shows(tmp_path, monkeypatch):
    load = Pretrained.load
    monkeypatch.setattr(Pretrained, "load", lambda self, attention: load(self, "sdpa"))
    with pytest.raises(bj.UserError, match="differ from PyTorch's by nan"):
        features_of(*set_up(tiny_models.write(tmp_path, "modernbert")))


def test_a_model_that_torchax_cannot_trace_is_refused(tmp_path, monkeypatch):
    def branch_on_values(module, arguments):
        return arguments if arguments[0].sum() > 0 else None

    def load(self, attention):
        network = Pretrained.network.func(self, attention)
        network.layernorm.register_forward_pre_hook(branch_on_values)
        return network

    monkeypatch.setattr(Pretrained, "load", load)
    with pytest.raises(bj.UserError, match="torchax cannot trace it"):
        features_of(*set_up(tiny_models.write(tmp_path, "vit"), IMAGES))


@pytest.mark.parametrize("kind", ["clip", "resnet"])
def test_a_model_that_is_no_single_transformer_is_refused(model, kind):
    with pytest.raises(bj.UserError, match="can give features, but cannot train"):
        features_of(*set_up(model(kind), IMAGES))


def test_its_gradients_under_vmap_are_pytorchs_in_the_weights_and_the_embeddings(model):
    import torch
    import transformers

    recipe, stream, x = set_up(model("bert"))
    problem, x = recipe.problem(stream), x[:3]

    def cost(weights, offset):
        return (problem.features(weights, Shifted(x, "embeddings", offset))[2][-1] ** 3).sum()

    offsets = np.random.default_rng(0).normal(size=(2, 3, 12 * 16)).astype(np.float32) / 10
    gradients = jax.jit(jax.vmap(lambda o: jax.grad(cost, (0, 1))(problem.init(KEY), o)))(offsets)

    network, mask = transformers.AutoModel.from_pretrained(model("bert")), torch.tensor(x >= 0)
    offset = torch.tensor(offsets[1], requires_grad=True)
    network.embeddings.register_forward_hook(lambda _, __, out: out + offset.view(out.shape))
    hidden = network(torch.tensor(x).clamp(min=0), mask).last_hidden_state
    (((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)) ** 3).sum().backward()
    np.testing.assert_allclose(gradients[1][1], offset.grad, atol=1e-4)
    for name, own in network.encoder.named_parameters("encoder"):
        np.testing.assert_allclose(gradients[0].params[name][1], own.grad, atol=1e-4, rtol=1e-4)


def test_an_adapter_adds_its_product_to_the_dense_layers_kernel(model):
    (adapted, stream, x), (whole, *_) = (
        set_up(model("bert"), rank=2, blocks=1),
        set_up(model("bert")),
    )
    adapted, whole = adapted.problem(stream), whole.problem(stream)
    low, full = (jax.jit(problem.init)(KEY) for problem in (adapted, whole))
    layer, up = (
        "encoder.layer.1.intermediate.dense",
        np.linspace(-1, 1, 64, dtype="f").reshape(2, 32),
    )
    low.params[f"{layer}.up"], full.params["head"] = up, low.params["head"]
    full.params[f"{layer}.weight"] += (low.params[f"{layer}.down"] @ up).T
    np.testing.assert_allclose(
        jax.jit(adapted.predict)(low, x), jax.jit(whole.predict)(full, x), atol=1e-5
    )
    own, kernel = (
        jax.jit(jax.grad(lambda w, p=p: (p.predict(w, x) ** 2).mean()))(weights).params
        for p, weights in ((adapted, low), (whole, full))
    )
    kernel, down = kernel[f"{layer}.weight"].T, low.params[f"{layer}.down"]
    np.testing.assert_allclose(own[f"{layer}.up"], down.T @ kernel, atol=1e-7, rtol=1e-3)
    np.testing.assert_allclose(own[f"{layer}.down"], kernel @ up.T, atol=1e-7, rtol=1e-3)
    assert min(np.abs(own[f"{layer}.{part}"]).max() for part in ("up", "down")) > 1e-5


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"blocks": 0}, 0),
        ({"blocks": 1}, 4 * 17 * 16 + 17 * 32 + 33 * 16 + 2 * 32),
        ({"rank": 3}, 2 * 3 * (4 * 32 + 2 * 48)),
    ],
)
def test_what_is_frozen_is_an_argument_that_all_seeds_share(model, settings, size):
    recipe, stream, x = set_up(model("bert"), **settings)
    problem = recipe.problem(stream)
    params = jax.eval_shape(problem.init, KEY).params
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == size + 17 * 4
    seeds = jax.vmap(lambda key: problem.predict(problem.init(key), x))
    shared = trace(seeds, (jax.random.split(KEY),), "cpu").weights.values()
    bridge = backbone._bridge(model_of(problem.model.encoder))
    words = bridge.weights["embeddings.word_embeddings.weight"]
    assert any(own is words for own in shared)


def test_bcl_plus_trains_adapters_on_texts_and_the_saved_learner_takes_them(model, tmp_path):
    recipe, stream, _ = set_up(model("bert"), rank=4, blocks=1)
    method = functools.partial(bj.bcl_plus, memory_size=16)
    recipe = bj.Recipe(recipe.model, method=method, optimizer=bj.default_optimizer(0.01))
    trained = recipe.fit(stream)
    assert trained.scores[-1].min() > 0.8
    assert np.abs(trained.weights.params["encoder.layer.1.output.dense.up"]).max() > 0.01
    trained.save(tmp_path / "pets.bcl")
    assert recipe.load(tmp_path / "pets.bcl").evaluate(TEXTS, LABELS).accuracy == pytest.approx(
        trained.scores[-1].mean()
    )
    moved = shutil.copytree(model("bert"), tmp_path / "moved")
    loaded = bj.load(tmp_path / "pets.bcl", encoder=str(moved))
    assert loaded.learner.problem.model.encoder.source == str(moved)
    np.testing.assert_array_equal(loaded.probabilities(TEXTS), trained.probabilities(TEXTS))
    other = set_up(tiny_models.write(tmp_path / "other", "bert", seed=1), rank=4, blocks=1)[0].model
    with pytest.raises(bj.UserError, match="encoded the data"):
        dataclasses.replace(recipe, model=other).load(tmp_path / "pets.bcl")


def test_it_computes_in_bfloat16_if_asked(model):
    recipe, stream, x = set_up(model("bert"), rank=2)
    problem = bj.Recipe(recipe.model, compute_dtype="bfloat16").problem(stream)
    half, full = (
        jax.jit(lambda p=p: p.predict(p.init(KEY), x))() for p in (problem, problem.in_float32)
    )
    assert 1e-4 < np.abs(half - full).max() < 0.1


def test_data_of_another_encoder_is_refused(model):
    recipe, *_ = set_up(model("bert"))
    with pytest.raises(bj.UserError, match="encoded the data"):
        recipe.fit(set_up(model("roberta"))[1])
    with pytest.raises(bj.UserError, match=r"takes token ids.*features=False"):
        recipe.fit([bj.Dataset((TEXTS, LABELS), encoder=model("bert"))])


def test_raw_images_of_the_models_size_are_prepared_once(model):
    raw = IMAGES[:, :16, :16]
    recipe, stream, x = set_up(model("dinov2"), raw, blocks=0)
    np.testing.assert_array_equal(x, set_up(model("dinov2"), list(raw))[2])
    assert (x != raw).any()
    np.testing.assert_array_equal(
        stored_inputs(x[[3, 1]], "", Reading(stream.columns[0])), x[[3, 1]]
    )
    with pytest.raises(bj.UserError, match="not a backbone's pixels"):
        bj.ncm(recipe.problem(stream), optax.sgd(1))
