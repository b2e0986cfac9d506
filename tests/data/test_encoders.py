"""Pretrained encoders, on tiny random models. Their own libraries are the reference."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny_models
import toys
from PIL import Image

import bcl_jax as bj
from bcl_jax.data.dataset import fingerprint
from bcl_jax.sources import encoders, pretrained

pytestmark = pytest.mark.integration
TEXTS, LABELS = toys.texts()
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 24, 30, 3), np.uint8)
SAMPLES = Path(__file__).parents[1] / "f89be74/encoders"


def hidden_of_each(folder, texts):
    """One text at a time, so that nothing is padded."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    return [network(**tokenizer(t, return_tensors="pt"))[0][0].numpy() for t in texts]


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_a_texts_features_are_the_mean_over_its_tokens(model, kind):
    expected = [hidden.mean(0) for hidden in hidden_of_each(model(kind), TEXTS)]
    np.testing.assert_allclose(bj.Encoder(model(kind))(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"pooling": "cls", "normalize": True},
        {"pooling": ("max", "lasttoken"), "dense": True},
        {"truncate_dim": 5, "normalize": True},
        {"prompts": {"pet": "my old "}, "default_prompt_name": "pet"},
        {"prompts": {"pet": "my old "}, "default_prompt_name": "pet", "include_prompt": False},
    ],
)
@pytest.mark.parametrize("prefix", [None, "", "a big "])
def test_a_sentence_transformers_features_are_its_librarys(model, tmp_path, settings, prefix):
    from sentence_transformers import SentenceTransformer

    folder = tiny_models.with_stages(model("bert"), tmp_path, **settings)
    expected = SentenceTransformer(folder).encode(TEXTS, prompt=prefix)
    np.testing.assert_allclose(bj.Encoder(folder, prefix=prefix)(TEXTS), expected, atol=1e-5)


def test_language_models_give_features_too(model):
    last = [hidden[-1] for hidden in hidden_of_each(model("llama"), TEXTS)]
    np.testing.assert_allclose(bj.Encoder(model("llama"))(TEXTS), last, atol=1e-5)
    means = [hidden.mean(0) for hidden in hidden_of_each(model("gpt2"), TEXTS)]
    np.testing.assert_allclose(bj.Encoder(model("gpt2"))(TEXTS), means, atol=1e-5)


def test_a_saved_learner_remembers_its_prefix(model, tmp_path):
    encoder, recipe = bj.Encoder(model("bert"), prefix="my "), bj.Recipe(method=bj.ncm)
    recipe.fit([bj.Dataset((TEXTS, LABELS), encoder=encoder)]).save(tmp_path / "pets.bcl")
    trained, features = recipe.load(tmp_path / "pets.bcl"), bj.Encoder(model("bert"))
    np.testing.assert_allclose(
        trained.outputs(TEXTS), trained.outputs(features([f"my {t}" for t in TEXTS])), atol=1e-5
    )
    with pytest.raises(bj.UserError, match="the same encoder"):
        trained.learn([bj.Dataset((TEXTS, LABELS), encoder=features)])


def test_each_setting_that_changes_the_features_changes_the_fingerprint(model, tmp_path):
    changes = [{}, {"truncate_dim": 5}, {"dense": True}, {"dense": True}]  # Of other weights.
    changes += [{"prompts": {"a": text}, "default_prompt_name": "a"} for text in ("my ", "old ")]
    folders = [
        tiny_models.with_stages(model("bert"), tmp_path / str(n), **own)
        for n, own in enumerate(changes)
    ]
    sources = [*folders, bj.Encoder(folders[0], prefix="my ")]
    found = {fingerprint(bj.Dataset((TEXTS, LABELS), encoder=own)) for own in sources}
    assert len(found) == len(sources)


@pytest.mark.parametrize(("kind", "positions"), [("bert", 16), ("roberta", 14)])
def test_a_long_text_is_cut_though_the_tokenizer_names_no_limit(model, tmp_path, kind, positions):
    folder = shutil.copytree(model(kind), tmp_path / kind)
    tiny_models.edit(folder, "tokenizer_config.json", model_max_length=int(1e30))
    with pytest.warns(UserWarning, match=f"cut to {positions} tokens"):
        features = bj.Encoder(folder)(["cat " * 50])
    expected = hidden_of_each(folder, ["cat " * (positions - 2)])[0].mean(0)
    np.testing.assert_allclose(features[0], expected, atol=1e-5)


def own_pixels(folder):
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return processor(list(map(Image.fromarray, IMAGES)), return_tensors="pt").pixel_values


@pytest.mark.parametrize("kind", tiny_models.IMAGE_MODELS)
def test_an_images_features_are_the_models_own(model, kind):
    import transformers

    make = getattr(transformers, tiny_models.IMAGE_MODELS[kind][0])
    options = {"mask_ratio": 0.0} if kind == "vit_mae" else {}
    network = make.from_pretrained(model(kind), **options).requires_grad_(False)
    pixels = own_pixels(model(kind))
    if kind in ("clip", "siglip"):
        expected = network.get_image_features(pixels).pooler_output
    elif kind == "clip_projected":
        expected = network(pixels).image_embeds
    elif kind.startswith("vit"):
        expected = network.base_model(pixels).last_hidden_state[:, 0]
    else:
        expected = network(pixels).pooler_output.flatten(1)
    features = bj.Encoder(model(kind))(IMAGES)
    assert features.std(axis=0).max() > 1e-2
    np.testing.assert_allclose(features, expected, atol=1e-5, rtol=1e-5)
    np.testing.assert_array_equal(features, bj.Encoder(model(kind))(IMAGES))


@pytest.mark.parametrize("kind", ["dinov2", "efficientnet"])
def test_stored_pixels_and_their_moments_give_the_processors_values(model, kind):
    encoder = bj.Encoder(model(kind), features=False)
    mean, std = encoders.pixel_moments(encoder)
    expected = own_pixels(model(kind)).movedim(1, -1)
    np.testing.assert_allclose((encoder(IMAGES) - mean) / std, expected, atol=1e-5)


def test_a_whole_processors_file_serves_too(model, tmp_path):
    import transformers

    folder = shutil.copytree(model("clip"), tmp_path / "clip")
    own = transformers.AutoImageProcessor.from_pretrained(folder)
    (folder / "preprocessor_config.json").unlink()
    transformers.CLIPProcessor(own, transformers.CLIPTokenizer()).save_pretrained(folder)
    np.testing.assert_array_equal(bj.Encoder(folder)(IMAGES), bj.Encoder(model("clip"))(IMAGES))


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_images_may_have_any_form(model, kind, tmp_path):
    pictures, paths = list(map(Image.fromarray, IMAGES)), [tmp_path / f"{n}.png" for n in range(6)]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    encoder = bj.Encoder(model(kind))
    for form in pictures, paths, [{"bytes": p.read_bytes(), "path": None} for p in paths]:
        np.testing.assert_array_equal(encoder(form), encoder(IMAGES))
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
        ("bert", TEXTS, {"max_length": 17}, "from 3 to 16"),
        ("bert", pd.DataFrame({"text": TEXTS}), {}, "must be a list"),
        ("bert", TEXTS, {"prefix": 1}, "must be texts"),
        ("vit", IMAGES, {"prefix": "a"}, "data.prefix must stay unset"),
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
    with pytest.raises(bj.UserError, match="no tokenizer and no image processor"):
        bj.Encoder(tmp_path / "bare")(TEXTS)


@pytest.mark.parametrize(("kind", "name"), [("bert", "layer.1.output"), ("beit", "pooler")])
def test_a_model_that_lacks_weights_is_refused(model, tmp_path, kind, name):
    from safetensors.numpy import load_file, save_file

    path = shutil.copytree(model(kind), tmp_path / kind) / "model.safetensors"
    save_file({key: own for key, own in load_file(path).items() if name not in key}, path)
    with pytest.raises(bj.UserError, match=f"lacks weights, such as .*{name}"):
        bj.Encoder(path.parent)(TEXTS if kind == "bert" else IMAGES)


def test_a_stage_that_is_unknown_or_pickled_is_refused(model, tmp_path):
    tiny_models.with_stages(model("bert"), tmp_path, dense=True)
    stages = json.loads((tmp_path / "modules.json").read_bytes())
    stages[2]["type"] = "own.Stage"
    (tmp_path / "modules.json").write_text(json.dumps(stages))
    with pytest.raises(bj.UserError, match="unsupported stage Stage"):
        bj.Encoder(tmp_path)(TEXTS)
    (tmp_path / "2_Dense/model.safetensors").rename(tmp_path / "2_Dense/pytorch_model.bin")
    with pytest.raises(bj.UserError, match=r"2_Dense has no model\.safetensors"):
        bj.Encoder(tmp_path)(TEXTS)


def test_a_models_own_choice_of_attention_is_passed_over(model, tmp_path):
    folder = shutil.copytree(model("bert"), tmp_path / "model")
    tiny_models.edit(folder, "config.json", attn_implementation="flash_attention_2")
    np.testing.assert_array_equal(bj.Encoder(folder)(TEXTS), bj.Encoder(model("bert"))(TEXTS))


def test_a_model_of_timm_is_refused(model, tmp_path):
    shutil.copy(Path(model("resnet"), "model.safetensors"), tmp_path)
    tiny_models.edit(tmp_path, "config.json", architecture="resnet18", pretrained_cfg={})
    with pytest.raises(bj.UserError, match="is timm's"):
        bj.Encoder(tmp_path)(IMAGES)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """`publish(folder, commit)` makes a model the newest of "some/pets" in an offline cache."""
    import huggingface_hub.constants

    repository = tmp_path / "hub/models--some--pets"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(folder, commit, whole=True):
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        if whole:
            monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *_, **__: [])
        pretrained._download.cache_clear()

    yield publish
    pretrained._download.cache_clear()


@pytest.mark.parametrize("features", [True, False])
def test_a_saved_learner_loads_the_commit_that_served(model, publish, tmp_path, features):
    encoder = bj.Encoder("some/pets", features=features)
    backbone = functools.partial(bj.Backbone, encoder=encoder, blocks=0)
    recipe = (
        bj.Recipe(method=bj.ncm) if features else bj.Recipe(backbone, method=bj.finetune, epochs=1)
    )
    publish(model("bert"), "a" * 40)
    trained = recipe.fit([bj.Dataset((TEXTS, LABELS), encoder=encoder)])
    trained.save(tmp_path / "pets.bcl")
    expected = trained.outputs(TEXTS)
    publish(model("roberta"), "b" * 40)
    np.testing.assert_array_equal(recipe.load(tmp_path / "pets.bcl").outputs(TEXTS), expected)
    assert bj.Dataset((TEXTS, LABELS), encoder=encoder).columns.encoder.revision == "b" * 40
    if not features:
        grown = recipe.load(tmp_path / "pets.bcl").learn([(TEXTS[:4], ["new"] * 4)])
        assert grown.learner.problem.model.encoder.revision == "a" * 40


def test_offline_a_model_that_may_be_cached_in_part_is_refused(model, publish):
    publish(model("bert"), "a" * 40, whole=False)
    with pytest.raises(bj.UserError, match="offline its cache, has in full"):
        bj.Encoder("some/pets")(TEXTS)


@pytest.mark.parametrize(
    ("variables", "gpus", "device"),
    [
        ({}, 4, "cuda:0"),
        ({"SLURM_LOCALID": "3"}, 4, "cuda:3"),
        ({"SLURM_LOCALID": "3"}, 1, "cuda:0"),
        ({"SLURM_LOCALID": "1", "JAX_LOCAL_DEVICE_IDS": "2,3"}, 4, "cuda:2"),
    ],
)
@pytest.mark.parametrize("kind", ["bert", "vit"])
def test_each_process_encodes_on_its_own_gpu_and_frees_it(
    model, monkeypatch, kind, variables, gpus, device
):
    import torch

    encoder, events = bj.Encoder(model(kind)), []
    network = encoders.model_of(encoder).network
    for name in "SLURM_LOCALID", "JAX_LOCAL_DEVICE_IDS":
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("freed"))
    monkeypatch.setattr(network, "to", lambda own: events.append(own) or network)
    encoder(TEXTS if kind == "bert" else IMAGES)
    assert (events[0], *events[-2:]) == (device, "cpu", "freed")


def stored_sample(name, folder=None):
    """A loader of a learner of f89be74, that release's record, the inputs and their fingerprint."""
    record = json.loads((SAMPLES / "expected.json").read_bytes())
    encoder = bj.Encoder(folder or SAMPLES / name.split("_")[0], **record[name]["settings"])
    if encoder.features:
        recipe = bj.Recipe(functools.partial(bj.MLP, width=2, depth=1), method=bj.ncm)
    else:
        recipe = bj.Recipe(
            functools.partial(bj.Backbone, encoder=encoder, rank=2), method=bj.finetune
        )
    pixels = (np.arange(12 * 24 * 30 * 3).reshape(12, 24, 30, 3) ** 2 % 251).astype(np.uint8)
    pair = record["texts"] if "bert" in name else pixels, [0, 1] * 6
    load = functools.partial(recipe.load, SAMPLES / f"{name}.bcl", encoder=encoder.source)
    return load, record[name], pair[0], fingerprint(bj.Dataset(pair, pair, encoder=encoder))


@pytest.mark.parametrize(
    "name", ["bert", "bert_cut", "bert_backbone", "dinov2", "dinov2_small", "dinov2_backbone"]
)
def test_a_learner_of_f89be74_predicts_as_it_did_and_its_data_is_the_same(name):
    load, record, inputs, found = stored_sample(name)
    np.testing.assert_allclose(load().outputs(inputs[:4]), record["outputs"], atol=1e-5)
    assert found == record["fingerprint"]


def test_a_learner_of_f89be74_is_refused_if_its_features_were_not_the_models_own(tmp_path):
    folder = shutil.copytree(SAMPLES / "bert", tmp_path / "bert")
    prompt = {"prompts": {"pet": "my "}, "default_prompt_name": "pet"}  # That release ignored it.
    tiny_models.edit(folder, "config_sentence_transformers.json", **prompt)
    for load, record, _, found in stored_sample("clip"), stored_sample("bert", folder):
        assert found != record["fingerprint"]
        with pytest.raises(bj.UserError, match="an earlier release computed other features"):
            load()


def test_copies_of_a_text_stay_on_one_side_however_their_features_round(model):
    texts = sorted(set(TEXTS))[:20]
    labels = [n % 2 for n in range(20)] * 3
    data = bj.Dataset((texts * 3, labels), encoder=model("bert"), test_fraction=0.2)
    gaps = np.abs(data.train.x[:, None] - data.test.x).max(axis=2)
    assert len(data.test.y) == 12 and gaps.min() > 1e-4


def test_a_byte_that_was_not_utf_8_does_not_stop_a_text(model):
    encoder = bj.Encoder(model("bert"))
    np.testing.assert_array_equal(encoder(["caf\udce9"]), encoder(["caf?"]))
