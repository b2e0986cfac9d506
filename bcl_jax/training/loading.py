"""Opens a saved learner with the recipe that its file holds."""

import os
from typing import Any

from bcl_jax.common.errors import UserError, check_choice
from bcl_jax.common.files import user_path
from bcl_jax.sources.encoders import encoder_of
from bcl_jax.store.learner_file import read_learner
from bcl_jax.training.parts import BUILT_IN, OWN, from_data
from bcl_jax.training.recipe import Recipe, restored_learner
from bcl_jax.training.trained import Trained


def load(path: str | os.PathLike[str], *, encoder: str | None = None, **parts: Any) -> Trained:
    """Opens what `Trained.save` wrote. The file holds its settings as data, and runs no code.

    Args:
        path: the file.
        encoder: where the learner's pretrained model is now, if its folder has moved.
        **parts: fields of `Recipe`, in place of the file's. Those that were your own code are
            needed, such as `model=MyNet` or `optimizer=optax.lion(1e-4)`.

    Returns:
        The learner, which predicts and goes on learning.

    Raises:
        UserError: if a part is missing, which the message names.

    Examples:
        >>> import bcl_jax, tempfile
        >>> pets = [[1.0, 0.0], [0.0, 1.0]], ["cat", "dog"]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     bcl_jax.Recipe(method=bcl_jax.ncm).fit([pets]).save(f"{folder}/pets.bcl")
        ...     bcl_jax.load(f"{folder}/pets.bcl").labels()
        ('cat', 'dog')
    """
    path = user_path(path, "the file")
    saved = read_learner(path, encoder)
    if saved.recipe is None:
        raise UserError(
            f"{path} holds no recipe, since it comes from `train` or from an earlier release. "
            "Open it with Recipe(...).load(path), and save it again."
        )
    for name in parts:
        check_choice("field of Recipe", name, saved.recipe)
    stored = {name: data for name, data in saved.recipe.items() if name not in parts}
    if missing := [name for name, data in stored.items() if data == OWN]:
        raise UserError(
            f"{path} was learned with your own {' and '.join(missing)}, and a file holds no code. "
            f"Open it with load(path, {', '.join(f'{name}=...' for name in missing)})."
        )
    # A Backbone is the model that encoded its data, wherever that is now.
    own = encoder_of(saved.past.columns)
    known = BUILT_IN | ({"Encoder": lambda **_: own} if own else {})
    fields = {name: from_data(data, known) for name, data in stored.items()}
    return restored_learner(Recipe(**fields, **parts), saved, path)
