"""The size, time and true accepts of `msml-export --int8`, beside the float export."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import masks
from benchmarks import peers
from benchmarks.hardening import Faces, true_accepts
from benchmarks.real import MOBILEFACENET, SFACE, Model, Real
from benchmarks.timing import Row, at_most, computing, row
from msml import Recognizer
from msml.image_files import find_images
from msml.inference.exporting.export import export


def measure(real: Real) -> Iterator[Row]:
    for model in (SFACE, MOBILEFACENET):
        with tempfile.TemporaryDirectory() as folder:
            yield from measure_model(real, model, Path(folder))


def measure_model(real: Real, model: Model, folder: Path) -> Iterator[Row]:
    original = real.models / model.file
    files = {"float": folder / "float.onnx", "int8": folder / "int8.onnx"}
    write = partial(
        export, original, like=original, model_input=model.input, like_input=model.input
    )
    write(files["float"])
    agreement = write(files["int8"], int8=find_images(real.faces / "groups")).int8
    assert agreement is not None
    work, beside = f"{model.name} in int8", "the float file"
    size = files["int8"].stat().st_size / files["float"].stat().st_size
    yield row(f"The size of {work}", beside, size, at_most(0.33)) | agreement._asdict()

    models = {name: Recognizer.load(file, device="cpu").for_crops() for name, file in files.items()}
    fed, face = models["float"].model_input, real.some_faces(1)
    calls = {name: partial(peers.onnxruntime(file, fed), face) for name, file in files.items()}
    seconds = computing(calls, 41)
    yield row(f"The time of {work}", beside, seconds["int8"] / seconds["float"], at_most(1))

    gallery, frontal = Faces.read(real.faces / "cfp/gallery"), Faces.read(real.frontal)
    enrolled = {name: each.embed(gallery.images) for name, each in models.items()}
    blocked = frontal.covered(masks.occluder("block", share=0.3))
    for condition, probes in (("clean", frontal), ("30% covered", blocked)):
        rates = {
            name: true_accepts(
                each.embed(probes.images), probes.people, enrolled[name], gallery.people
            )
            for name, each in models.items()
        }
        lost = {"points lost": rates["float"] - rates["int8"], "target": at_most(1, "points lost")}
        yield {"work": f"True accepts of {work}, {condition}"} | rates | lost
