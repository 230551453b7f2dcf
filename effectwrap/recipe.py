"""The documented import path of the thesis's training runs."""

from effectwrap.thesis.recipe import VARIANTS, Recipe, get_constant_rate, representation_of, train

_constant = get_constant_rate  # the model.zip files of version 0.2 pickle this path

__all__ = ["VARIANTS", "Recipe", "representation_of", "train"]
