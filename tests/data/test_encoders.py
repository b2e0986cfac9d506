"""Pretrained encoders, on tiny random models. transformers itself is the reference."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toys
from PIL import Image

import bcl_jax as bj
from bcl_jax.data.dataset import fingerprint
from bcl_jax.sources import encoders

pytestmark = pytest.mark.integration
TEXTS, LABELS = toys.texts()
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 24, 30, 3), np.uint8)


def reference(folder, **inputs):
    import torch
    import transformers

    with torch.no_grad():
        return transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state.numpy()


def hidden_of_each(folder, texts):
    """One text at a time, so that nothing is padded."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    return [network(torch.tensor([tokenizer(t).input_ids]))[0][0].numpy() for t in texts]


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_a_texts_features_are_the_mean_over_its_tokens(model, kind):
    expected = [hidden.mean(0) for hidden in hidden_of_each(model(kind), TEXTS)]
    np.testing.assert_allclose(bj.Encoder(model(kind))(TEXTS), expected, atol=1e-5)


def with_stages(source, folder, *stages):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    modules = [{"type": f"sentence_transformers.models.{s}", "path": f"1_{s}"} for s in stages]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    return bj.Encoder(folder)


def test_a_sentence_transformer_is_pooled_as_its_files_say(model, tmp_path):
    first = np.array([hidden[0] for hidden in hidden_of_each(model("bert"), TEXTS[:5])])
    features = with_stages(model("bert"), tmp_path, "Pooling", "Normalize")(TEXTS[:5])
    np.testing.assert_allclose(features, first / np.linalg.norm(first, axis=1)[:, None], atol=1e-5)
    with pytest.raises(bj.UserError, match="stage Dense, which is not supported"):
        with_stages(model("bert"), tmp_path, "Pooling", "Dense")(TEXTS)


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_images_get_the_models_own_preprocessing_in_any_form(model, kind, tmp_path):
    import transformers

    pictures = list(map(Image.fromarray, IMAGES))
    inputs = transformers.AutoImageProcessor.from_pretrained(model(kind))(
        pictures, return_tensors="pt"
    )
    expected, paths = (
        reference(model(kind), **inputs)[:, 0],
        [tmp_path / f"{n}.png" for n in range(6)],
    )
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    for form in IMAGES, pictures, paths, [{"bytes": p.read_bytes(), "path": None} for p in paths]:
        np.testing.assert_allclose(bj.Encoder(model(kind))(form), expected, atol=1e-5)
    assert bj.Encoder(model(kind), image_size=8, features=False)(IMAGES).shape == (6, 8, 8, 3)
    assert bj.Encoder(model(kind), image_size=8)(IMAGES).shape == (6, 16)


def test_features_are_computed_once_and_a_stopped_call_goes_on(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(encoders, "_CHUNK", 16)
    encode, calls = encoders._encode, []

    def counted(encoder, texts):
        calls.append(len(texts))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return encode(encoder, texts)

    def load(texts=TEXTS, kind="bert"):
        return bj.Dataset((texts, LABELS), encoder=model(kind))

    monkeypatch.setattr(encoders, "_encode", counted)
    with pytest.raises(KeyboardInterrupt):
        load()
    first = load()
    assert len(calls) == 4
    np.testing.assert_array_equal(load().train.x, first.train.x)
    assert len(calls) == 4
    edited = load([*TEXTS[:-1], "owl"])
    assert len(calls) == 5
    assert len(set(map(fingerprint, (first, edited, load(kind="roberta"))))) == 3
    assert len(calls) == 8


def test_a_saved_learner_takes_texts_learns_new_classes_and_knows_its_model(model, tmp_path):
    folder = shutil.copytree(model("bert"), tmp_path / "model")
    frame, recipe = pd.DataFrame({"text": TEXTS, "pet": LABELS}), bj.Recipe(method=bj.slda)
    early = frame.pet.isin(["cat", "dog"])
    frame[early].to_csv(tmp_path / "pets.csv")
    data = bj.load_dataset(tmp_path / "pets.csv", label="pet", encoder=folder)
    recipe.fit([data]).save(tmp_path / "pets.bcl")

    moved = Path(folder).rename(tmp_path / "moved")
    with pytest.raises(bj.UserError, match="neither a folder nor a name"):
        recipe.load(tmp_path / "pets.bcl").predict(["a cat"])
    with pytest.raises(bj.UserError, match="not the model that the training data was encoded"):
        recipe.load(tmp_path / "pets.bcl", encoder=model("roberta"))
    (moved / "notes.txt").write_text("No part of the model.")
    frame[~early].to_csv(tmp_path / "later.csv", sep=";")
    trained = recipe.load(tmp_path / "pets.bcl", encoder=moved).learn([tmp_path / "later.csv"])
    np.testing.assert_array_equal(trained.outputs(frame), trained.outputs(TEXTS))
    assert len(trained.predict(["my cat.jpg"])) == 1
    assert trained.labels() == ("cat", "dog", "hen", "owl")
    assert trained.evaluate(TEXTS, LABELS).accuracy > 0.8
    np.testing.assert_array_equal(trained.outputs(TEXTS), trained.outputs(bj.Encoder(moved)(TEXTS)))
    with pytest.raises(bj.UserError, match="even if there is only one"):
        trained.predict("a cat")
    with pytest.raises(bj.UserError, match="the same encoder"):
        trained.learn([bj.Dataset((TEXTS, LABELS), encoder=model("roberta"))])


def test_a_config_encodes_a_folder_of_images_and_its_run_takes_paths(model, tmp_path):
    for name, colour in ("red", "red"), ("blue", "blue"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for side in range(20, 25):
            Image.new("RGB", (side, 30), colour).save(tmp_path / "photos" / name / f"{side}.jpg")
    config = bj.load_config("scifar100_pretrained:ncm")
    config.data.source, config.data.encoder = str(tmp_path / "photos"), model("dinov2")
    config.data.image_size, config.stream.tasks, config.figures, config.seeds = 8, 2, False, 2
    bj.run_experiment(config, tmp_path / "run")
    paths = [tmp_path / "photos" / name / "20.jpg" for name in ("red", "blue")]
    assert bj.load_run(tmp_path / "run", 1).predict(paths).tolist() == ["red", "blue"]


def test_pickled_weights_and_a_models_own_code_are_refused(model, tmp_path):
    folder = shutil.copytree(model("bert"), tmp_path / "model")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}
    (folder / "config.json").write_text(json.dumps(own))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(bj.UserError, match="needs code of its own, which is never run"):
        bj.Encoder(folder)(TEXTS)
    assert not (tmp_path / "ran").exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(bj.UserError, match=r"has no model\.safetensors"):
        bj.Encoder(folder)(TEXTS)


@pytest.mark.parametrize(
    ("kind", "inputs", "settings", "message"),
    [
        ("bert", ["a cat", None], {}, "takes texts, but row 1"),
        (
            "bert",
            [Path(__file__).parents[2].joinpath("docs/split_mnist.png").as_posix()],
            {},
            "the paths of images",
        ),
        ("bert", TEXTS, {"image_size": 8}, "data.image_size must stay unset"),
        ("bert", TEXTS, {"max_length": 13}, "from 3 to 12"),
        ("vit", TEXTS, {}, "takes images: paths"),
        ("vit", IMAGES / 255, {}, "an array of float64"),
        ("vit", IMAGES[0], {}, "even if there is only one"),
        ("vit", ["absent.png"], {}, "Cannot read the image absent.png"),
    ],
)
def test_inputs_of_another_kind_are_named(model, kind, inputs, settings, message):
    with pytest.raises(bj.UserError, match=message):
        bj.Encoder(model(kind), **settings)(inputs)


def test_a_model_without_its_tokenizer_is_refused(model, tmp_path):
    shutil.copytree(
        model("bert"), tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "vocab*")
    )
    with pytest.raises(bj.UserError, match=r"neither a tokenizer\.json"):
        bj.Encoder(tmp_path / "bare")(TEXTS)


def test_a_masked_autoencoder_sees_the_whole_image(model):
    encoder = bj.Encoder(model("vit_mae"))
    np.testing.assert_allclose(encoder(IMAGES), encoder(IMAGES), atol=1e-5)
