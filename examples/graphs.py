"""Graphs for node classification: a built-in one, or a user's `.npz` file."""

from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from common import InputError, file_errors, require_extra

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST, UNUSED = range(4)


class Graph(NamedTuple):
    features: np.ndarray  # [nodes, features]
    labels: np.ndarray  # [nodes] class ids; those of unused nodes are never read
    edges: np.ndarray  # [2, edges] node ids, read as undirected
    split: np.ndarray  # [nodes] 0 train, 1 validation, 2 test, 3 unused


def digits_graph() -> Graph:
    """Alpaydin and Kaynak's handwritten digits, each joined to the five that look most like it."""
    # Only this graph needs scikit-learn, which is slow to import.
    require_extra("examples", "sklearn")
    from sklearn.datasets import load_digits
    from sklearn.neighbors import kneighbors_graph

    pixels, labels = load_digits(return_X_y=True)
    split = np.full(len(labels), TEST)
    sampler = np.random.default_rng(0)
    for digit in range(10):
        nodes = sampler.permutation(np.flatnonzero(labels == digit))
        split[nodes[:10]], split[nodes[10:60]] = TRAIN, VALIDATION
    return Graph(pixels / 16, labels, np.stack(kneighbors_graph(pixels, 5).nonzero()), split)


def load_graph(path: Path) -> Graph:
    """Each node's features are scaled to a total size of 1, as is usual for word counts."""
    try:
        with file_errors(path), np.lib.npyio.NpzFile(path) as archive:
            arrays = {name: archive[name] for name in Graph._fields if name in archive}
    except (BadZipFile, ValueError) as error:
        raise InputError(f"{path} is not an .npz file of numeric arrays: {error}") from error

    def checked(name: str, *shape: int | str, whole: bool = True) -> np.ndarray:
        """A string in `shape` stands for any size."""
        if name not in arrays:
            raise InputError(f"{path} has no array '{name}'; it needs {', '.join(Graph._fields)}")
        array = arrays[name]
        fits = array.ndim == len(shape) and all(
            isinstance(wanted, str) or wanted == size
            for wanted, size in zip(shape, array.shape, strict=True)
        )
        if not fits:
            wanted = ", ".join(map(str, shape))
            raise InputError(
                f"{path}: '{name}' must have shape [{wanted}], got {list(array.shape)}"
            )
        if array.dtype.kind not in ("iu" if whole else "biuf"):
            wanted = "integers" if whole else "numbers"
            raise InputError(f"{path}: '{name}' must hold {wanted}, got {array.dtype}")
        return array.astype(np.int64 if whole else np.float32)

    def require(name: str, values: np.ndarray, valid: np.ndarray, wanted: str) -> None:
        if not valid.all():
            raise InputError(f"{path}: '{name}' must hold {wanted}, got {values[~valid][0]}")

    features = checked("features", "nodes", "features", whole=False)
    nodes = len(features)
    labels, split = checked("labels", nodes), checked("split", nodes)
    edges = checked("edges", 2, "edges")
    require("features", features, np.isfinite(features), "finite numbers")
    require("edges", edges, (edges >= 0) & (edges < nodes), f"node ids from 0 to {nodes - 1}")
    require("split", split, (split >= TRAIN) & (split <= UNUSED), "codes from 0 to 3")
    require("labels", labels, (labels >= 0) | (split == UNUSED), "class ids from 0 for used nodes")
    if not features.any():
        raise InputError(f"{path}: 'features' has no value other than 0")
    if not (split == TRAIN).any():
        raise InputError(f"{path}: 'split' has no training node (code 0)")
    totals = np.abs(features).sum(axis=1, keepdims=True)
    return Graph(features / np.where(totals > 0, totals, 1), labels, edges, split)
