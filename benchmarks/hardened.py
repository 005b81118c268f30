"""The time of a hardening step, and of the hardened file beside its original."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import peers
from benchmarks.real import EDGEFACE, MOBILEFACENET, SFACE, Model, Real
from benchmarks.timing import Row, in_this_process, row
from msml import Recognizer
from msml.config import load_config
from msml.data import open_faces
from msml.data.sampler import Position
from msml.inference.exporting.export import export
from msml.models.files.opening import open_model
from msml.models.weights import save_weights
from msml.training.learner import Learner
from msml.training.opening import StartModel
from msml.training.runtime.acceleration import choose_precision, keep_freed_memory
from msml.training.runtime.processes import Processes
from msml.training.sources import Sources
from msml.training.storage.run_folder import RunFolder
from msml.training.tasks import choose_task
from msml.training.tasks.base import Setup

_TARGETS = {SFACE: "at most 1.2", MOBILEFACENET: "at most 1.35", EDGEFACE: "at most 1.5"}
_CPU = torch.device("cpu")


def measure(real: Real) -> Iterator[Row]:
    keep_freed_memory()
    for model in _TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            yield from measure_model(real, model, Path(folder))


def measure_model(real: Real, model: Model, folder: Path) -> Iterator[Row]:
    """A few steps will do, since a file's speed does not depend on how far it was trained."""
    original, hardened = real.models / model.file, folder / "hardened.onnx"
    recognizer = Recognizer.load(original, device="cpu", model_input=model.input)
    learner = _learner(real, model, folder)
    yield _step(learner, recognizer, model, real)
    save_weights(weights := hardened.with_suffix(".safetensors"), learner.task.network)
    export(weights, hardened, like=original, like_input=model.input)
    face = real.some_faces(1)
    for tool, load in (("OpenCV", peers.opencv), ("onnxruntime", peers.onnxruntime)):
        files = {"original": original, "hardened": hardened}
        calls = {name: partial(load(f, recognizer.model_input), face) for name, f in files.items()}
        seconds = in_this_process(calls, 31)
        ratio = seconds["hardened"] / seconds["original"]
        result = row(
            f"The time of {model.name}, hardened, in {tool}", "its original", ratio, _TARGETS[model]
        )
        yield result | {f"{name} ms": 1000 * taken for name, taken in seconds.items()}


def _learner(real: Real, model: Model, folder: Path) -> Learner:
    file = real.models / model.file
    config = load_config("harden", ["data.workers=0"]).changed({"init": str(file)})
    kind, start = choose_task(config), StartModel(open_model(file, model_input=model.input))
    sources = kind.select_faces(Sources(open_faces(real.frontal)), config)
    precision = getattr(torch, choose_precision(config.train, _CPU, None))
    setup = Setup(config, sources, Processes(_CPU), RunFolder(folder), precision, start)
    task = kind(setup)
    task.network.add_realigner()
    learner = Learner(task)
    learner.updater.set_rates(0.1)
    return learner


def _step(learner: Learner, recognizer: Recognizer, model: Model, real: Real) -> Row:
    """A step passes each bare face, and its covered copies, through the model."""
    task, steps = learner.task, itertools.count()
    size = task.config.train.batch_size
    with closing(task.build_loader().tensors(Position(), size, _CPU)) as source:
        batches = [next(source)]
        batches += itertools.islice(source, size // len(batches[0].clean) - 1)
    covered = sum(len(batch.faces) for batch in batches)
    faces = np.concatenate([real.some_faces(size), real.some_faces(covered)])
    seconds = in_this_process(
        {
            "step": lambda: learner.step(batches, next(steps)),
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
        "at most 2.5",
    )
    return result | {f"with its {size} bare faces too": seconds["step"] / seconds["embedding"]}
