"""Batches for training: the order of the samples, and the worker processes that prepare them."""

import io
import multiprocessing
import pickle
import signal
import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from masks import Occluder
from msml.config import Config
from msml.data.faces import FaceSet
from msml.data.samples import Batch, Samples, build_occluders
from msml.errors import MSMLError

_ARRAYS = ("faces", "labels", "clean", "covered", "spots")


class Position(NamedTuple):
    """A place in the order of the samples, which is the same on any number of processes."""

    epoch: int = 0
    offset: int = 0
    """Samples of this epoch already used, by all processes together."""


@dataclass(frozen=True)
class Sampler:
    """Cuts each epoch's shuffle into steps, and a step into batches for each process."""

    count: int
    batch_size: int
    seed: int = 0
    accumulate: int = 1
    rank: int = 0
    processes: int = 1

    def __post_init__(self) -> None:
        if self.count < self.total_batch:
            raise MSMLError(
                f"There are {self.count} faces to train on, fewer than one total batch of "
                f"{self.total_batch}. Lower train.batch_size."
            )

    @property
    def total_batch(self) -> int:
        return self.batch_size * self.accumulate * self.processes

    @property
    def steps_per_epoch(self) -> int:
        return self.count // self.total_batch

    def next_whole_step(self, position: Position) -> Position:
        """`position`, or the next epoch's start if no whole step is left in this one."""
        fits = position.offset + self.total_batch <= self.count
        return position if fits else Position(position.epoch + 1)

    def after(self, position: Position) -> Position:
        return self.next_whole_step(Position(position.epoch, position.offset + self.total_batch))

    def steps_left(self, position: Position, epochs: int) -> int:
        if position.epoch >= epochs:
            return 0
        in_this_epoch = (self.count - position.offset) // self.total_batch
        return in_this_epoch + (epochs - position.epoch - 1) * self.steps_per_epoch

    def epochs_for(self, position: Position, steps: int) -> int:
        """The number of epochs, counted from the first, within which `steps` more steps end."""
        later = steps - self.steps_left(position, position.epoch + 1)
        return position.epoch + 1 + -(-later // self.steps_per_epoch)

    def batches(self, start: Position, epochs: int) -> Iterator[tuple[int, np.ndarray]]:
        """This process's (epoch, indices), from `start` to the end of `epochs` epochs."""
        for epoch in range(start.epoch, epochs):
            order = np.arange(self.count, dtype=np.uint32)
            np.random.default_rng([self.seed, epoch]).shuffle(order)
            order = order[start.offset if epoch == start.epoch else 0 :]
            whole = order[: len(order) - len(order) % self.total_batch]
            for indices in whole.reshape(-1, self.processes, self.batch_size)[:, self.rank]:
                yield epoch, indices


class Loader:
    """Shuffled batches of occluded and augmented faces.

    Args:
        faces: The training set.
        config: Its `occlusion`, `augmentation`, `data`, `train` and `seed` shape the batches.
        side: The faces' width and height in pixels.
        rank: This process's number, from 0. Each process gets other samples.
        processes: How many processes share each epoch.
        occluders: Those of the mix that are built already, by name.
        samples: The class that makes a batch.

    Raises:
        MSMLError: If the mix is bad, or the faces are fewer than a batch. Reading batches raises
            it for a damaged face, unless `data.skip_damaged` is set.
    """

    def __init__(
        self,
        faces: FaceSet,
        config: Config,
        *,
        side: int = 112,
        rank: int = 0,
        processes: int = 1,
        occluders: Mapping[str, Occluder] | None = None,
        samples: type[Samples] = Samples,
    ) -> None:
        self._faces, self._config, self._side = faces, config, side
        self._occluders, self._samples = build_occluders(config.occlusion, occluders), samples
        train = config.train
        self.sampler = Sampler(
            len(faces), train.batch_size, config.seed, train.accumulate, rank, processes
        )

    def numpy(self, epoch: int) -> Iterator[Batch]:
        """The batches of this `epoch`, from 0, as finished NumPy arrays. `Batch` has the shapes."""
        for batch in self._stream(Position(epoch), epoch + 1, defer_light=False, pin=False):
            yield _convert(batch, torch.Tensor.numpy)

    def tensors(
        self, start: Position, epochs: int, device: torch.device
    ) -> Generator[Batch, None, None]:
        """Batches on `device`, from `start` to the end of `epochs`, with `spots` still to apply."""
        batches = self._stream(start, epochs, defer_light=True, pin=device.type == "cuda")
        try:
            yield from _send(batches, device) if device.type == "cuda" else batches
        finally:
            batches.close()

    def _stream(
        self, start: Position, epochs: int, defer_light: bool, pin: bool
    ) -> Generator[Batch, None, None]:
        workers = self._config.data.workers or 0
        samples = self._samples(self._faces, self._config, self._side, defer_light, self._occluders)
        others = set(multiprocessing.active_children())
        loader = DataLoader(
            _Tensors(samples),
            batch_size=None,
            sampler=self.sampler.batches(start, epochs),
            num_workers=workers,
            pin_memory=pin,
            timeout=self._config.train.timeout if workers else 0,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # Or starting would draw from the global one.
        )
        with starting_workers(samples) if workers else nullcontext():
            batches = iter(loader)
        ours = set(multiprocessing.active_children()) - others
        try:
            for batch in batches:
                if isinstance(batch, MSMLError):
                    raise batch
                yield batch
        finally:
            if workers:
                # Not left to the garbage collector: an error's traceback keeps the iterator alive.
                batches._shutdown_workers()  # type: ignore[attr-defined]
            for worker in ours:
                worker.kill()  # One that is stuck ignores the polite signal.


class _Tensors(Dataset):
    """`Samples` as a PyTorch data set, whose items are whole batches."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples

    def __getitem__(self, key: tuple[int, np.ndarray]) -> Batch | MSMLError:
        try:
            return _convert(self._samples[key], _to_tensor)
        except MSMLError as error:
            # Raised in a worker, it would come out wrapped in that worker's traceback.
            return error


def _to_tensor(array: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    # Left to the queue's thread, a lack of shared memory would lose the batch and hang the run.
    return tensor if get_worker_info() is None else tensor.share_memory_()


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    # These reach the whole job, and the main process needs its workers until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _convert(batch: Batch, change: Any) -> Batch:
    arrays = {name: getattr(batch, name) for name in _ARRAYS}
    return batch._replace(**{k: change(v) for k, v in arrays.items() if v is not None})


def _send(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Copy on a stream of its own, which overlaps the steps that the GPU is still working on."""
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def send(tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(copying):
            sent = tensor.to(device, non_blocking=True)
        sent.record_stream(computing)
        return sent

    for batch in batches:
        sent = _convert(batch, send)
        computing.wait_stream(copying)
        yield sent


@contextmanager
def starting_workers(job: object) -> Iterator[None]:
    """Within this, a spawned worker imports the main script only if `job` has a part of it.

    So most scripts need no `__main__` guard on Windows and macOS, and one that lacks a needed guard
    is told so. `multiprocessing` has no setting for this, so the script is hidden from it.
    """
    if multiprocessing.get_start_method() == "fork":
        yield
    elif _needs_script(job):
        # With no work, since sending much to a worker that dies at its start would block for good.
        trial = multiprocessing.Process()
        trial.start()
        trial.join()
        if trial.exitcode:
            raise MSMLError(
                "Loader workers import your script for the classes in it, and that failed. Put the "
                'code that trains under `if __name__ == "__main__":`, or set data.workers=0.'
            )
        yield
    else:
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = script


def _needs_script(job: object) -> bool:
    """Whether pickling `job` meets a class or function of the main script."""
    modules = set()

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            modules.add(getattr(value, "__module__", None))
            return NotImplemented

    Pickler(io.BytesIO(), 5, buffer_callback=lambda _: None).dump(job)  # Copies no array.
    return "__main__" in modules
