"""`Recognizer.embed` on other people's ONNX files, beside OpenCV and onnxruntime."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.iresnet_file import write_iresnet50
from benchmarks.real import ESPRESSIF, MOBILEFACENET, SFACE, Real
from benchmarks.timing import Row, at_least, computing, row
from msml import Recognizer
from msml.inference.runners.pytorch import cpu_has_bfloat16

_OPENCV_SF = "cv2.FaceRecognizerSF"
_LEAST_COSINES = {"float32": 0.99999, "bfloat16": 0.999}


def measure(real: Real) -> Iterator[Row]:
    faces = real.some_faces(32)
    for model in (SFACE, ESPRESSIF, MOBILEFACENET):
        yield from compare(model.name, real.models / model.file, faces, model.input)
    with tempfile.TemporaryDirectory() as folder:
        file = write_iresnet50(Path(folder, "iresnet50.onnx"))
        yield from compare("IResNet-50", file, faces, "insightface", repeats=(9, 3))


def compare(
    name: str,
    file: Path,
    faces: np.ndarray,
    model_input: str | None,
    repeats: tuple[int, int] = (41, 5),
) -> Iterator[Row]:
    load = partial(Recognizer.load, file, device="cpu", model_input=model_input)
    checking = load()  # By default, each image is first judged to be a photo or a crop.
    ours = {"float32": checking.for_crops()}
    if cpu_has_bfloat16():
        ours["bfloat16"] = load(bfloat16=True).for_crops()
    fed, is_sface = ours["float32"].model_input, name == SFACE.name
    theirs = {"onnxruntime": peers.onnxruntime(file, fed)}
    if is_sface:
        theirs[_OPENCV_SF] = peers.face_recognizer_sf(file)
    else:
        theirs["OpenCV"] = peers.opencv(file, fed)

    expected = theirs["onnxruntime"](faces[:16])
    found = {precision: model.embed(faces[:16]) for precision, model in ours.items()}
    for precision, embeddings in found.items():
        cosine = (embeddings * expected).sum(1).min()
        if not cosine >= _LEAST_COSINES[precision]:
            raise RuntimeError(f"{name} in {precision} has a cosine of only {cosine}")
    has_bfloat16 = "bfloat16" in ours
    if has_bfloat16 and np.array_equal(found["bfloat16"], found["float32"]):
        del ours["bfloat16"]  # It failed its check, and runs in float32.
    paths = theirs | {precision: model.embed for precision, model in ours.items()}
    paths["float32 with the check for photos"] = checking.embed
    for batch, turns in zip((1, 32), repeats, strict=True):
        calls = {path: partial(embed, faces[:batch]) for path, embed in paths.items()}
        seconds = computing(calls, turns)
        times = {f"{path} ms": 1000 * taken / batch for path, taken in seconds.items()}
        peer = min(theirs, key=seconds.__getitem__)
        work = f"Embedding with {name} at batch {batch}"
        ratio = seconds[peer] / seconds["float32"]
        yield row(f"{work}, float32", peer, ratio, at_least(1)) | times
        if has_bfloat16:
            best = min(ours, key=seconds.__getitem__)
            yield row(f"{work}, fastest: {best}", peer, seconds[peer] / seconds[best], at_least(2))
    if not has_bfloat16:
        yield {"work": f"Embedding with {name} in bfloat16", "unmeasured": "on this CPU"}
