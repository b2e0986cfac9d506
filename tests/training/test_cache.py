import functools
import os
import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import bcl_jax as bj
from bcl_jax.training import cache

RECIPE = bj.Recipe(functools.partial(bj.MLP, depth=0), method=bj.finetune, steps=2)
PETS = [[0.0], [1.0]], ["cat", "dog"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where the cache goes for a user who has set nothing."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    suite = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()
    yield tmp_path / "bcl_jax/compiled"
    jax.config.update("jax_compilation_cache_dir", suite)
    reset_cache()


def entries(folder):
    return {entry: entry.stat().st_mtime_ns for entry in folder.glob("*-cache")}


def test_a_second_fit_reads_what_the_first_compiled_and_jax_is_left_as_it_was(folder):
    settings, show, hits = dict(jax.config.values), warnings.showwarning, []
    first = RECIPE.fit([PETS]).outputs([0.5])
    written = entries(folder)
    jax.monitoring.register_event_listener(note := lambda event, **_: hits.append(event))
    np.testing.assert_array_equal(RECIPE.fit([PETS]).outputs([0.5]), first)
    jax.monitoring.unregister_event_listener(note)
    jax.jit(lambda x: 3 * x + 7)(np.ones(5))
    assert hits.count("/jax/compilation_cache/cache_hits") == len(written) > 3
    assert (entries(folder), jax.config.values, warnings.showwarning) == (written, settings, show)
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("action", ["error", "ignore"])
def test_damaged_entries_are_replaced_whatever_becomes_of_warnings(folder, action):
    first = RECIPE.fit([PETS]).outputs([0.5])
    for entry in entries(folder):
        entry.write_bytes(entry.read_bytes()[:100])
    for _ in range(2):
        with warnings.catch_warnings(action=action, category=UserWarning):
            np.testing.assert_array_equal(RECIPE.fit([PETS]).outputs([0.5]), first)
    assert min(entry.stat().st_size for entry in entries(folder)) > 100


def test_the_cache_needs_one_host_and_a_home_to_write_to(folder, monkeypatch):
    def used():
        with cache.compilation_cache():
            return jax.config.values["jax_compilation_cache_dir"]

    assert used() == str(folder)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_count", lambda: 2)
        assert used() is None
    (folder / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "file"))
    assert used() is None


def test_a_cache_that_the_user_has_set_up_is_left_alone():
    settings = dict(jax.config.values)
    with cache.compilation_cache():
        assert jax.config.values == settings


def test_empty_entries_go_and_the_oldest_beyond_the_limit(tmp_path):
    for age, size in enumerate([40, 0, 50, 30]):
        (entry := tmp_path / f"{age}-cache").write_bytes(bytes(size))
        os.utime(entry, (100 - age, 100 - age))
    cache.prune(tmp_path, 100)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["0-cache", "2-cache"]
