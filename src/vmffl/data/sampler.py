import numpy as np


class BatchSampler:
    """The faces of any step, from the seed and the step alone: resuming and splitting need no state.

    An epoch is a shuffle of all faces, less the last incomplete batch. With `balance` above 0, faces are
    instead drawn with weight n^-balance, where n is their person's count: at 1, all people equally often.
    With `per_person` above 1, a person's faces come in runs of up to that many.
    """

    def __init__(
        self, labels: np.ndarray, batch_size: int, seed: int, balance: float = 0, per_person: int = 1
    ) -> None:
        self.batch_size = min(batch_size, len(labels))
        self.steps_per_epoch = len(labels) // self.batch_size
        self._labels, self._seed, self._per_person = labels, seed, per_person
        self._cumulative = np.cumsum(np.bincount(labels)[labels] ** -float(balance)) if balance else None
        self._current = -1, np.empty(0)

    def batch(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._current[0] != epoch:
            self._current = epoch, self._shuffle(epoch)
        return self._current[1][position * self.batch_size : (position + 1) * self.batch_size]

    def _shuffle(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self._seed, 0, epoch])
        order = random.permutation(len(self._labels))
        if self._cumulative is not None:
            # Evenly spaced draws: every face comes up as often as its weight says, to within one.
            spacing = self._cumulative[-1] / len(order)
            order = np.searchsorted(self._cumulative, (order + random.random()) * spacing)
        return self._in_runs(order, random) if self._per_person > 1 else order

    def _in_runs(self, order: np.ndarray, random: np.random.Generator) -> np.ndarray:
        order = order[np.argsort(self._labels[order], kind="stable")]
        labels, places = self._labels[order], np.arange(len(order))
        run_starts = places - (places - np.searchsorted(labels, labels)) % self._per_person
        return order[np.argsort(random.random(len(order))[run_starts], kind="stable")]
