"""Fourier transforms and partitions. test_fft.py and test_sorting.py go through their options."""

import numpy as np
import scipy.fft


def partitioned_in_place(v):
    v = v.copy()
    v.partition(2)
    return v[2]


CASES = [
    lambda m: (np.fft.fft(m), np.fft.ifft(m, 5), np.fft.irfft(m), np.fft.hfft(m, norm="ortho")),
    lambda m: (np.fft.rfft(m), np.fft.ihfft(m, 7, 0)),
    lambda t: (np.fft.fft2(t), np.fft.ifft2(t), np.fft.fftn(t), np.fft.ifftn(t, axes=(0, 2))),
    lambda t: (np.fft.rfft2(t), np.fft.rfftn(t)),
    lambda t: (np.fft.irfft2(t), np.fft.irfftn(t, (3, 5), (0, 2))),
    lambda m: (np.fft.fftshift(m), np.fft.ifftshift(m, 1), scipy.fft.fftshift(m, 0), scipy.fft.ifftshift(m)),
    lambda n, c: (np.fft.fftfreq(n, c), np.fft.rfftfreq(n), scipy.fft.fftfreq(n), scipy.fft.rfftfreq(n, c)),
    lambda v: np.fft.rfft(v, scipy.fft.next_fast_len(len(v) + 9)),
    lambda m: (scipy.fft.fft(m), scipy.fft.ifft(m, 5), scipy.fft.irfft(m), scipy.fft.hfft(m, norm="ortho")),
    lambda m: (scipy.fft.rfft(m), scipy.fft.ihfft(m, 7, 0)),
    lambda t: (scipy.fft.fft2(t), scipy.fft.ifft2(t), scipy.fft.fftn(t), scipy.fft.ifftn(t, axes=(0, 2))),
    lambda t: (scipy.fft.rfft2(t), scipy.fft.rfftn(t), scipy.fft.ihfft2(t), scipy.fft.ihfftn(t)),
    lambda t: (scipy.fft.irfft2(t), scipy.fft.irfftn(t), scipy.fft.hfft2(t), scipy.fft.hfftn(t)),
    lambda m: (scipy.fft.dct(m), scipy.fft.idct(m, 1), scipy.fft.dst(m, norm="ortho"), scipy.fft.idst(m, 4)),
    lambda m: (scipy.fft.dctn(m), scipy.fft.idctn(m), scipy.fft.dstn(m, 1), scipy.fft.idstn(m)),
    lambda v: partitioned_in_place(v),
]
