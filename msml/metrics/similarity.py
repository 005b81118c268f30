"""Cosine similarity: embeddings of unit length, and probes against a gallery."""

import numpy as np


def row_lengths(rows: np.ndarray) -> np.ndarray:
    """The Euclidean length of each row of (N, D), as (N,) float64."""
    # In float64, where the squares of an untrained network's outputs cannot overflow.
    return np.sqrt(np.einsum("nd,nd->n", rows, rows, dtype=np.float64))


def unit_length(rows: np.ndarray) -> np.ndarray:
    """The rows of (N, D) scaled to a length of 1, as float32. A row of zeros stays so."""
    scaled = np.empty(rows.shape, np.float32)
    return np.divide(rows, np.maximum(row_lengths(rows), 1e-30)[:, None], out=scaled)
