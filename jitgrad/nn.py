"""Losses for classifiers. They work on plain NumPy arrays and inside compiled functions alike."""

from typing import Any

import numpy as np

from jitgrad.library.dual import call, require_true
from jitgrad.tracing.recorded import recordable

__all__ = ["log_softmax", "sparse_softmax_cross_entropy"]


@recordable
def log_softmax(logits: Any, axis: Any = -1) -> Any:
    """The logarithm of `softmax(logits)` along `axis`, without overflow or underflow on the way."""
    import scipy.special  # Slow to import.

    return call(scipy.special.log_softmax, logits, axis)


@recordable
def sparse_softmax_cross_entropy(logits: Any, labels: Any) -> Any:
    """Minus the log-probability of each label, given logits with the classes along their last axis.

    `labels` holds integers from 0 to `logits.shape[-1] - 1`. It and the result have the shape `logits.shape[:-1]`.
    """
    logits, labels = call(np.asarray, logits), call(np.asarray, labels)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    mismatch = "labels must have the shape of logits without its last axis"
    if labels.ndim != logits.ndim - 1:
        raise ValueError(mismatch)
    for given, wanted in zip(labels.shape, logits.shape, strict=False):
        require_true(given == wanted, mismatch)
    classes = logits.shape[-1]
    require_true(((labels >= 0) & (labels < classes)).all(), "labels must be at least 0 and less than logits.shape[-1]")
    # A selection fuses with the softmax, and its gradient needs no scatter.
    is_label = call(np.arange, classes) == labels[..., None]
    return -call(np.where, is_label, log_softmax(logits), 0).sum(-1)
