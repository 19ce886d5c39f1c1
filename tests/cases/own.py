"""jitgrad's own functions, against their plain forms. test_image.py and test_scipy.py check those in turn."""

import numpy as np

import jitgrad
from jitgrad import image, nn


def resampling(kernel):
    return lambda t, c: image.scale_and_translate(t, (3, 7), (1 / c, c), (-0.2 * c, c * c), kernel)


CASES = [
    lambda m, v: (jitgrad.identity(m), jitgrad.identity(m, v * 2)),
    lambda t: (nn.log_softmax(t), nn.log_softmax(t, 0)),
    lambda t, i: nn.sparse_softmax_cross_entropy(t, np.resize(i % 3, t.shape[:-1])),
    *map(resampling, image.KERNELS),
    lambda m, n, c: image.scale_and_translate(m, (n + 1, 5), np.array([0.9, 0.7]) * c, [c, 0], "keyscubic", False),
    lambda t, c: image.scale_and_translate(t[..., None], (2, 5, 4, 1), (c, c), (0.1, 0.2)),
]
