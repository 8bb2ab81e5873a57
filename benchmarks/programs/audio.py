"""Turn clips of a recording into log-mel spectrograms with a Pool, and find each band's mean and deviation."""

import argparse
import time

import numpy
import torch.multiprocessing as mp
from report import report

RATE, CLIP_SECONDS, WINDOW, HOP, BANDS, WORKERS = 16_000, 10, 400, 160, 80, 2


def mel_filters():
    mels = 2595 * numpy.log10(1 + numpy.fft.rfftfreq(WINDOW, 1 / RATE) / 700)
    centres, spacing = numpy.linspace(0, mels[-1], BANDS + 2, retstep=True)
    return numpy.maximum(0, 1 - abs(mels[:, None] - centres[1:-1]) / spacing).astype(numpy.float32)


FILTERS, TAPER = mel_filters(), numpy.hanning(WINDOW).astype(numpy.float32)


def spectrogram(clip):
    frames = numpy.lib.stride_tricks.sliding_window_view(clip, WINDOW)[::HOP]
    return numpy.log(abs(numpy.fft.rfft(frames * TAPER)) ** 2 @ FILTERS + 1e-6)


def main(path):
    recording, length = numpy.load(path), RATE * CLIP_SECONDS
    clips = [recording[first : first + length] for first in range(0, len(recording) - length + 1, RATE)]

    start, (sums, squares), frames = time.perf_counter(), numpy.zeros((2, BANDS)), 0
    with mp.Pool(WORKERS) as pool:
        for features in pool.imap(spectrogram, clips):
            sums += features.sum(0)
            squares += numpy.square(features).sum(0)
            frames += len(features)
    seconds = time.perf_counter() - start
    means = sums / frames
    report([*means, *numpy.sqrt(squares / frames - means**2)], work=seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a .npy file of float32 samples at 16 kHz. A clip starts at each second")
    main(parser.parse_args().path)
