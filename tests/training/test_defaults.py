"""A small case of each way in which defaults can fail on data that nobody tuned them for."""

import functools

import chex
import jax
import numpy as np
import optax
import pandas as pd
import pytest
import toys
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split

import bcl_jax as bj
from bcl_jax.experiment.build import config_job
from bcl_jax.methods.table import METHODS

# JAX warns, and compiles anew, when it reads a program that the other worker is still writing.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:Error reading persistent compilation cache"
)
MODEL = functools.partial(bj.MLP, width=32)
QUICK = functools.partial(bj.Recipe, MODEL, method=bj.finetune)


def readings(classes=(0, 1), size=200, seed=0):
    """The class shows in thousandths, beside a column of noise in the thousands."""
    rng, y = np.random.default_rng([seed, *classes]), np.resize(classes, size)
    signal = 1e-3 * (y + rng.normal(0, 0.1, size))
    return np.column_stack([signal, rng.normal(1e5, 1e3, size), np.full(size, 3.3)]), y


@pytest.mark.parametrize("method", [bj.ncm, *toys.first_tier(bj.slda, bj.bcl, bj.bcl_plus)])
def test_small_tasks_with_columns_in_their_own_units_are_learned(method):
    trained = bj.Recipe(method=method).fit([readings(size=60)])
    assert trained.evaluate(*readings(seed=1)).accuracy > 0.97
    if method in (bj.bcl, bj.bcl_plus):
        trained = trained.learn([readings((2, 3), size=60)])
        assert trained.evaluate(*readings((0, 1, 2, 3), seed=1)).accuracy > 0.95


def test_a_few_wild_values_do_not_flatten_their_column():
    x, y = readings()
    x[:6, 0] = -9999
    assert QUICK().fit([(x, y)]).evaluate(*readings(seed=1)).accuracy > 0.97


@pytest.mark.parametrize("per_channel", [None, True])
@pytest.mark.integration
def test_a_column_that_starts_to_vary_does_not_drown_the_others(per_channel):
    def task(classes, spread, seed=0):
        x, y = readings(classes, seed=seed)
        return np.column_stack([x, np.random.default_rng(seed).normal(0, spread, len(x))]), y

    trained = bj.Recipe(per_channel=per_channel).fit([task((0, 1), 1e-6)])
    assert trained.learn([task((2, 3), 1)]).evaluate(*task((2, 3), 1, seed=1)).accuracy > 0.95


@pytest.mark.parametrize("method", toys.first_tier(bj.slda, bj.bcl, bj.bcl_plus))
def test_later_classes_far_outside_the_first_task_stay_apart(method):
    # In the first species' units, the petals of the others are 19 and 28 deviations longer.
    x, y = load_iris(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y, stratify=y, random_state=0)
    trained = bj.Recipe(method=method).fit(bj.split_stream(bj.Dataset((x, y)), 3))
    assert trained.evaluate(x_test, y_test).accuracy > 0.9


@pytest.mark.integration
def test_a_regression_follows_a_drift_of_many_deviations():
    rng, periods = np.random.default_rng(0), []
    for start, end in (0, 0.05), (0.05, 0.5), (0.5, 1):
        x = np.column_stack([rng.uniform(start, end, 400), rng.normal(size=(400, 3))])
        y = 100 * x[:, 0] + 5 * x[:, 1]
        periods.append(bj.Dataset((x[:300], y[:300]), (x[300:], y[300:]), regression=True))
    errors = bj.Recipe(scenario="domain").fit(periods).scores[-1]
    assert errors.mean() < 0.03 * np.var([period.test.y for period in periods])


@pytest.mark.parametrize("unit", [0.0001, 10000.0])
@pytest.mark.integration
def test_a_column_that_the_first_task_cannot_scale_is_named_if_its_units_are_far_from_1(unit):
    recipe, (x, y) = bj.Recipe(method=bj.ncm), readings((2, 3))
    x[:, 2] += y
    trained = recipe.fit([readings(), (x, y)])
    later = x * [1, 1, unit], y
    for learn in (lambda: recipe.fit([readings(), later])), (lambda: trained.learn([later])):
        with pytest.warns(UserWarning, match="index 2 has no scale"):
            learn()


@pytest.mark.parametrize("table", [np.asarray, pd.DataFrame])
def test_a_pair_without_its_list_is_told_so(table):
    x, y = readings()
    with pytest.raises(bj.UserError, match=r"such as \[\(x, y\)\]"):
        bj.Recipe().fit((table(x), y))


@pytest.mark.parametrize("method", [bj.bcl, bj.bcl_plus])
@pytest.mark.integration
def test_player_1_leaves_a_label_that_lies_where_the_data_hardly_varies(method):
    def task(seed):
        rng, y = np.random.default_rng(seed), np.arange(300) % 2
        shared = rng.normal(size=(300, 1))
        return shared + 0.05 * (y[:, None] * [1, -1] + rng.normal(0, 0.2, (300, 2))), y

    recipes = (bj.Recipe(MODEL, method=functools.partial(method, **r)) for r in ({}, {"radius": 2}))
    default, ball = (recipe.fit([task(0)]).evaluate(*task(1)).accuracy for recipe in recipes)
    assert default > 0.9 and ball < 0.7


@pytest.mark.parametrize(
    ("x", "columns"),
    [
        (np.random.default_rng(0).random((9, 6, 8)), False),
        (np.random.default_rng(0).normal(size=(9, 6, 6)), False),
        (np.random.default_rng(0).normal(size=(9, 6, 6)) * [1, 1, 1, 1, 1, 1e3], True),
        (np.random.default_rng(0).normal(size=(9, 6, 8, 3)), False),
        (np.arange(54, dtype=np.uint8).reshape(9, 6), False),
        (pd.DataFrame(np.arange(54, dtype=np.uint8).reshape(9, 6), columns=list("abcdef")), True),
        (np.random.default_rng(0).normal(size=(9, 24, 6)), True),
        (np.random.default_rng(0).uniform(0, 100, (9, 24, 6)), True),
        (np.random.default_rng(0).integers(256, size=(9, 24, 6)), False),
    ],
)
def test_images_are_scaled_as_a_whole_and_tables_by_column(x, columns):
    tasks = [(x, np.arange(9) % 2)]
    problem = bj.Recipe().problem(tasks)
    assert (np.shape(problem.std), problem.compress) == ((6,) * columns, columns)
    assert np.shape(bj.Recipe(per_channel=False).problem(tasks).std) == ()


def prices(offset, slope):
    x = np.linspace(0, 1, 120)
    y = np.column_stack([offset + slope * x, 1e-3 * x])
    return bj.Dataset((x[::2], y[::2]), (x[1::2], y[1::2]), regression=True)


@pytest.mark.parametrize(
    ("scenario", "method"),
    [("task", bj.derpp), ("task", bj.bcl), ("domain", bj.bcl_plus)],
)
@pytest.mark.integration
def test_targets_of_any_size_are_predicted_and_scored_in_their_units(scenario, method, tmp_path):
    tasks = [prices(3e5, 1e5), prices(-2, 1) if scenario == "task" else prices(3e5, 1e5)]
    recipe = bj.Recipe(MODEL, scenario=scenario, method=method)
    recipe.fit(tasks[:1]).save(tmp_path / "prices.bcl")
    trained = recipe.load(tmp_path / "prices.bcl").learn(tasks[1:], earlier_tests=[tasks[0].test])
    for task, (x, y) in enumerate(data.test for data in tasks):
        errors = np.square(trained.predict(x, task) - y)
        assert (errors.mean(axis=0) < 0.01 * y.var(axis=0)).all()
        assert trained.scores[-1, task] == pytest.approx(errors.mean(), rel=0.01)


@pytest.mark.integration
def test_whole_valued_targets_are_not_taken_for_classes():
    x = np.arange(100.0)
    with pytest.raises(bj.UserError, match="regression=True"):
        bj.Recipe().fit([(x, x)])
    trained = QUICK(scenario="domain").fit([bj.Dataset((x, x), regression=True)])
    assert trained.learn([(x, x.astype(int)) * 2]).scores[1, 1] < 0.01 * x.var()


@pytest.mark.parametrize(
    ("size", "fields", "updates"),
    [(100, {}, 400), (20_000, {}, 626), (100, {"epochs": 3}, 6), (100, {"steps": 7}, 7)],
)
def test_a_task_gets_enough_updates_unless_the_user_counts_them(size, fields, updates):
    assert QUICK(**fields).sweep([readings(size=size)]).updates == updates


def test_the_default_rate_rises_and_falls_within_each_task():
    optimizer, clock = bj.Recipe().optimizer, functools.partial(toys.clock, 3, steps=1000)
    steps = [optimizer.update(1.0, optimizer.init(0.0), clock=clock(n))[0] for n in (0, 100, 550)]
    np.testing.assert_allclose(steps, [-0.001 / 101, -0.001, -0.0005], rtol=1e-4)


@pytest.mark.parametrize("method", [bj.bcl, bj.bcl_plus])
@pytest.mark.integration
def test_a_field_of_the_game_is_a_keyword_that_is_swept_and_recorded(method, tmp_path):
    off = functools.partial(method, ascent_steps=0, memory_size=8)
    recipe = functools.partial(bj.Recipe, MODEL, steps=3)
    weights = recipe(method=off).fit([readings()], workdir=tmp_path).weights
    assert bj.read_results(tmp_path)["config"]["method"]["ascent_steps"] == 0
    ball = functools.partial(method, radius=5.0, memory_size=8)
    swept = recipe(method=ball).sweep([readings()], grid={"method.relative_radius": [0.0, 1.0]})
    chex.assert_trees_all_close(swept.trained(0).weights, weights, atol=1e-6)
    assert optax.tree.norm(optax.tree.sub(swept.trained(1).weights, weights)) > 1e-3
    with pytest.raises(bj.UserError, match="Did you mean ascent_steps"):
        recipe(method=functools.partial(method, ascend_steps=0)).fit([readings()])


@pytest.mark.parametrize(
    "make", toys.first_tier(lambda data: [data], lambda data: bj.split_stream(data, 2))
)
def test_data_without_tests_is_learned_whole_and_has_no_score(make, tmp_path):
    frame = pd.DataFrame({"size": np.arange(30.0), "label": np.arange(30) % 2})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    recipe = bj.Recipe(MODEL, method=bj.naive_rehearsal, steps=2)
    trained = recipe.fit(make(bj.load_dataset(tmp_path / "rows.csv")), workdir=tmp_path / "run")
    assert trained.state.memory.size == 30 and np.isnan(trained.scores).all()
    (run,) = bj.read_results(tmp_path / "run")["runs"]
    assert {run["final"], run["anytime"], *run["initial_scores"]} == {None}
    assert run["status"] == "ok"
    assert "nan" not in bj.write_report(tmp_path / "run", tmp_path / "report")
    with pytest.raises(bj.UserError, match="give test_fraction"):
        _ = bj.Dataset(frame).test
    assert len(bj.Dataset(frame, test_fraction=0.2).test.y) == 6


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.integration
def test_a_recipe_and_a_config_count_each_heads_steps_alike(later):
    settings = {"scenario": "task", "stream.tasks": 3, "train.epochs": 4, "model.width": 32}
    job = config_job(bj.make_config("naive_rehearsal", settings), (toys.blobs(),))
    expected = bj.train(job.learner, job.stream, epochs=4).trained(0).weights
    recipe = bj.Recipe(MODEL, scenario="task", method=bj.naive_rehearsal, epochs=4)
    data = [(*map(np.asarray, toys.everything(t)[:2]),) * 2 for t in job.stream]
    trained = recipe.fit(data[:1], reserve=[2, 2]).learn(data[1:]) if later else recipe.fit(data)
    chex.assert_trees_all_close(trained.weights, expected, atol=1e-5)


@pytest.mark.parametrize(
    "name", toys.first_tier("er", "derpp", "er_ace", "mer", "clser", "gdumb", "bcl_plus")
)
def test_a_reservoir_stores_an_example_once(name):
    own = {"task_free": True, "retrain_steps": 1}
    settings = {key: value for key, value in own.items() if key in METHODS[name].settings()}
    method = functools.partial(METHODS[name].factory, memory_size=100, **settings)
    state = bj.Recipe(MODEL, method=method, epochs=3, batch_size=8).fit(toys.tagged([20, 9])).state
    store = getattr(state.memory, "store", state.memory)
    assert store.offered == 29
    assert sorted(store.examples.x[:29, 0].tolist()) == list(range(29))


def test_every_method_has_one_buffer_size_and_its_papers_form():
    defaults = [method.settings() for method in METHODS.values()]
    assert {own["memory_size"] for own in defaults if "memory_size" in own} == {5000}
    quirks = "rehearse", "divide_by_classes", "every_epoch"
    assert {own[key] for own in defaults for key in quirks if key in own} == {False}
    for method, key in zip(("gem", "lwf", "er"), quirks, strict=True):
        assert bj.load_config(f"pmnist_idl:{method}").method[key]


def test_sldas_shrinkage_follows_the_scale_of_the_data():
    x, y = toys.blobs().train
    recipe = bj.Recipe(method=functools.partial(bj.slda, shrinkage=0.1), normalize=False)
    small, large = (recipe.fit([(s * x, y)]).outputs(s * x) for s in (1e-5, 1e2))
    np.testing.assert_allclose(small, large, atol=1e-3 * np.abs(large).max())


@pytest.mark.parametrize("method", [bj.clser, functools.partial(bj.bcl_plus, task_free=True)])
@pytest.mark.integration
def test_an_averaged_teacher_has_learned_a_short_task_by_its_end(method):
    recipe = bj.Recipe(MODEL, method=method, optimizer=optax.adam(0.02), steps=200)
    trained, short = recipe.fit([readings()], reserve=[2]), readings((2, 3))
    trained = bj.Trained(**vars(trained) | {"_options": trained._options._replace(steps=30)})
    assert trained.learn([short]).evaluate(*short).accuracy > 0.9


@pytest.mark.parametrize("layer", ["hidden_0", "head"])
@pytest.mark.integration
def test_weights_that_the_optimiser_freezes_stay_still_in_the_look_ahead(layer):
    names = ["hidden_0", "head"]
    frozen = optax.chain(optax.sgd(0.1), optax.freeze({name: name == layer for name in names}))
    method = functools.partial(bj.bcl, lookahead_rate=0.5, memory_size=8)
    recipe = functools.partial(bj.Recipe, toys.SmallMLP, scenario="task", method=method, steps=3)
    stream = bj.split_stream(toys.blobs(), 2)
    initial = recipe().problem(stream).init(jax.random.key(0))
    others = recipe(optimizer=optax.sgd(0.1), trainable=[name for name in names if name != layer])
    fitted = (own.fit(stream, initial=initial) for own in (recipe(optimizer=frozen), others))
    chex.assert_trees_all_close(*(trained.weights for trained in fitted), atol=1e-6)


@pytest.mark.integration
def test_a_run_does_not_resume_without_its_early_stopping(tmp_path):
    class EarlyStopping(bj.Callback):
        def on_epoch_end(self, event):
            if event.validation_scores().min() > 1:  # It has yet to stop anything.
                event.stop_task()

    class Pause(bj.Callback):
        def on_task_end(self, event):
            event.stop_training()

    stream = bj.split_stream(toys.blobs().with_validation(0.2), 2)
    fit = functools.partial(QUICK(epochs=2).fit, stream, workdir=tmp_path)
    fit(callbacks=[EarlyStopping(), Pause()])
    for callbacks in [], [Pause()]:
        with pytest.raises(bj.UserError, match="began with EarlyStopping,"):
            fit(callbacks=callbacks)
    assert fit(callbacks=[EarlyStopping()]).scores.shape == fit().scores.shape == (2, 2)
