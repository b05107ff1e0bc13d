"""Fit a random forest to statistics of each sound's spectrum over time. It takes the time that it needs."""

from protocol import read_problem  # isort: skip

import librosa
import numpy as np
from sklearn.ensemble import RandomForestClassifier


def statistics(sound: np.ndarray) -> np.ndarray:
    """Summarise the mel bands, their cepstrum and its changes, and the rate of zero crossings."""
    # The suite's sounds have about this rate, which only places the bands.
    power = librosa.feature.melspectrogram(y=sound, sr=10_000, n_fft=512, hop_length=128, n_mels=40)
    bands = librosa.power_to_db(power)
    cepstrum = librosa.feature.mfcc(S=bands, n_mfcc=20)
    crossings = librosa.feature.zero_crossing_rate(sound, frame_length=512, hop_length=128)
    series = np.concatenate([bands, cepstrum, librosa.feature.delta(cepstrum), crossings])
    return np.concatenate([series.mean(axis=1), series.std(axis=1), series.min(axis=1), series.max(axis=1)])


def main() -> None:
    problem = read_problem(__doc__)
    forest = RandomForestClassifier(500, random_state=problem.seed, n_jobs=-1)
    forest.fit([statistics(sound[:, 0]) for sound in problem.x], problem.y)
    problem.fitted("")
    problem.answer(forest.predict([statistics(sound[:, 0]) for sound in problem.test_x]))


if __name__ == "__main__":
    main()
