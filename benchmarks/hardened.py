"""The time of a hardening step, and of the hardened file beside its original."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch

import masks
from benchmarks import peers
from benchmarks.iresnet_file import write_iresnet50
from benchmarks.real import EDGEFACE, MOBILEFACENET, SFACE, Model, Real
from benchmarks.timing import Row, at_least, at_most, computing, row, side_by_side
from msml import Recognizer
from msml.config import load_config
from msml.data import open_faces
from msml.data.loader import Position
from msml.data.samples import Batch
from msml.inference.exporting.export import export
from msml.models.files.opened import open_model
from msml.models.weights import save_weights
from msml.training.plan import choose_task
from msml.training.runtime.acceleration import choose_precision, keeping_freed_memory
from msml.training.runtime.processes import Processes
from msml.training.sources import Sources
from msml.training.start_model import StartModel
from msml.training.storage.run_folder import RunFolder
from msml.training.tasks.base import Setup, Task

# In onnxruntime on a bare face, and otherwise. A file takes as long for either face.
_TARGETS = {SFACE: (1.2, 1.35), MOBILEFACENET: (1.35, 1.8), EDGEFACE: (1.5, 1.5)}
_CPU, _GPU_BATCH = torch.device("cpu"), 32


def measure(real: Real) -> Iterator[Row]:
    for model in _TARGETS:
        with keeping_freed_memory(_CPU), tempfile.TemporaryDirectory() as folder:
            yield from measure_model(real, model, Path(folder))


def measure_model(real: Real, model: Model, folder: Path) -> Iterator[Row]:
    """A few steps will do, since a file's speed does not depend on how far it was trained."""
    original, hardened = real.models / model.file, folder / "hardened.onnx"
    recognizer = Recognizer.load(original, device="cpu", model_input=model.input).for_crops()
    task = _task(real, model, folder)
    yield _step(task, recognizer, model, real)
    save_weights(weights := hardened.with_suffix(".safetensors"), task.network)
    export(weights, hardened, like=original, like_input=model.input)
    bare = real.some_faces(1)
    masked = masks.occluder("worn_mask")(bare[0], np.random.default_rng(0))[0][None]
    least, usual = _TARGETS[model]
    for tool, load, face, target in (
        ("onnxruntime, bare", peers.onnxruntime, bare, least),
        ("onnxruntime, covered", peers.onnxruntime, masked, usual),
        ("OpenCV", peers.opencv, masked, usual),
    ):
        files = {"original": original, "hardened": hardened}
        calls = {name: partial(load(f, recognizer.model_input), face) for name, f in files.items()}
        seconds = computing(calls, 101)
        ratio = seconds["hardened"] / seconds["original"]
        work = f"The time of {model.name}, hardened, in {tool}"
        result = row(work, "its original", ratio, at_most(target))
        yield result | {f"{name} ms": 1000 * taken for name, taken in seconds.items()}


def measure_steps(real: Real, device: str, steps: int = 50) -> Iterator[Row]:
    """The pace of hardening an IResNet-50, from disk and from batches that are already there."""
    with tempfile.TemporaryDirectory() as folder:
        file = write_iresnet50(Path(folder, "iresnet50.onnx"))
        model = Model("IResNet-50", str(file), "insightface")
        task = _task(real, model, Path(folder), torch.device(device), _GPU_BATCH)
    loader, count = task.build_loader(), itertools.count()

    def learn(source: Iterator[Batch]) -> None:
        for _ in range(steps):
            figures = task.step([*itertools.islice(source, loader.sampler.accumulate)], next(count))
        figures["loss"].item()  # Waits for a GPU.

    with closing(loader.tensors(Position(), 10**6, task.processes.device)) as disk:
        ready = itertools.cycle([*itertools.islice(disk, 8)])
        seconds = side_by_side({"ready": partial(learn, ready), "disk": partial(learn, disk)}, 3)
    speed = steps * _GPU_BATCH * task.config.hardening.covers / seconds["disk"]
    work = f"Hardening an IResNet-50 from disk ({speed:,.0f} covered faces/s)"
    yield row(work, "batches on the device", seconds["ready"] / seconds["disk"], at_least(0.95))


def _task(
    real: Real, model: Model, folder: Path, device: torch.device = _CPU, batch: int | None = None
) -> Task:
    file, settings = real.models / model.file, [f"train.batch_size={batch}"] if batch else []
    config = load_config("harden", settings).changed({"init": str(file)})
    kind, start = choose_task(config), StartModel(open_model(file, model_input=model.input))
    sources = kind.select_faces(Sources(open_faces(real.frontal)), config)
    precision = getattr(torch, choose_precision(config.train, device, None))
    setup = Setup(config, sources, Processes(device), RunFolder(folder), precision, start)
    task = kind.build(setup)
    task.updater.set_rates(0.1)
    return task


def _step(task: Task, recognizer: Recognizer, model: Model, real: Real) -> Row:
    """A step passes each bare face, and its covered copies, through the model."""
    steps = itertools.count()
    size = task.config.train.batch_size
    with closing(task.build_loader().tensors(Position(), size, _CPU)) as source:
        batches = [next(source)]
        batches += itertools.islice(source, size // len(batches[0].clean) - 1)
    covered = sum(len(batch.faces) for batch in batches)
    faces = np.concatenate([real.some_faces(size), real.some_faces(covered)])
    seconds = computing(
        {
            "step": lambda: task.step(batches, next(steps)),
            "embedding": lambda: recognizer.embed(faces),
        },
        repeats=3,
    )
    each = seconds["embedding"] / len(faces)
    work = f"The time of a step that hardens {model.name} ({seconds['step']:.2f} s)"
    result = row(
        work,
        f"embedding its {covered} covered faces",
        seconds["step"] / (each * covered),
        None,
    )
    return result | {f"with its {size} bare faces too": seconds["step"] / seconds["embedding"]}
