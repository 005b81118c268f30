"""Cosine similarity: embeddings of unit length, and probes against a gallery."""

from collections.abc import Iterator

import numpy as np


def row_lengths(rows: np.ndarray) -> np.ndarray:
    """The Euclidean length of each row of (N, D), as (N,) float64."""
    # In float64, where the squares of an untrained network's outputs cannot overflow.
    return np.sqrt(np.einsum("nd,nd->n", rows, rows, dtype=np.float64))


def unit_length(rows: np.ndarray) -> np.ndarray:
    """The rows of (N, D) scaled to a length of 1, as float32. A row of zeros stays so."""
    scaled = np.empty(rows.shape, np.float32)
    return np.divide(rows, np.maximum(row_lengths(rows), 1e-30)[:, None], out=scaled)


def row_blocks(count: int, size: int) -> list[slice]:
    """Slices that cut `count` rows into blocks of at most `size`."""
    return [slice(start, start + size) for start in range(0, count, size)]


def similarity_blocks(
    probes: np.ndarray, gallery: np.ndarray, size: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Blocks of `size` probes (N, D), each with its cosines (size, M) to the gallery (M, D)."""
    return ((rows, probes[rows] @ gallery.T) for rows in row_blocks(len(probes), size))
