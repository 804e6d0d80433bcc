"""Plain trees of arrays, stored column by column.

A tree is a dictionary, a list, ``None``, or anything that NumPy takes as an array. Many trees of
one form, such as the fits of thousands of groups, need only as many arrays as one:

    PATH            the values, stacked; or, where their shapes differ, end to end
    PATH.shapes     in that case their shapes, filled up with -1
    PATH.present    which of the values are not ``None``, unless all are
    PATH.lengths    of lists, whose items follow one another under PATH/item
    PATH/KEY        a dictionary's entries; under PATH/KIND/KEY if it has a ``kind``
"""

from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


def columns(path: str, trees: list[Any]) -> Arrays:
    if not trees:
        return {}
    if not all(present := [tree is not None for tree in trees]):
        rest = columns(path, [tree for tree in trees if tree is not None])
        return {f"{path}.present": np.array(present), **rest}
    if isinstance(trees[0], list):
        items = columns(f"{path}/item", [*chain(*trees)])
        return {f"{path}.lengths": np.array([*map(len, trees)], np.int64), **items}
    if not isinstance(trees[0], dict):
        return leaves(path, [np.asarray(tree) for tree in trees])
    if "kind" not in trees[0]:
        return _entries(path, trees)
    kinds = [tree["kind"] for tree in trees]
    arrays = columns(f"{path}/kind", kinds)
    for kind in dict.fromkeys(kinds):
        arrays |= _entries(f"{path}/{kind}", [tree for tree in trees if tree["kind"] == kind])
    return arrays


def _entries(path: str, trees: list[dict[str, Any]]) -> Arrays:
    each = (columns(f"{path}/{k}", [tree[k] for tree in trees]) for k in trees[0] if k != "kind")
    return {name: array for arrays in each for name, array in arrays.items()}


def leaves(path: str, values: list[NDArray[Any]]) -> Arrays:
    shapes = [leaf.shape for leaf in values]
    if len(set(shapes)) == 1:
        return {path: np.array(values) if len(values) > 1 else values[0][None]}
    most = max(map(len, shapes))
    table = np.array([shape + (-1,) * (most - len(shape)) for shape in shapes], np.int64)
    return {path: np.concatenate(values, axis=None), f"{path}.shapes": table}
