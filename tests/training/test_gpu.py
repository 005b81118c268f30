import pytest
import torch

from msml.training.runtime.processes import Processes
from tests.training.tiny import assert_identical, metrics, resume, run, task_and_batches

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_gpu_training_follows_the_cpu_and_resumes(tmp_path, precision):
    settings = (
        "model.dropout=0",
        "train.batch_size=16",
        "train.lr=0.1",
        "train.segmentation_lr=0.1",
    )
    on_gpu = (*settings, "train.device=auto", f"train.precision={precision}", "data.workers=2")
    assert run(tmp_path / "cpu", *settings) == 0
    assert run(tmp_path / "gpu", *on_gpu, "train.max_steps=3") == 0
    assert resume(tmp_path / "gpu", *on_gpu) == 0
    assert "cuda" in (tmp_path / "gpu/train.log").read_text()
    cpu, gpu = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("cpu", "gpu"))
    assert gpu == pytest.approx(cpu, rel=0.03)


@pytest.mark.parametrize(
    "settings",
    [(), ("train.precision=float16",), ("head.kind=cadface", "head.sample_rate=0.5")],
    ids=str,
)
def test_gpu_steps_never_wait_for_the_device(settings):
    task, batches = task_and_batches(*settings, processes=Processes(torch.device("cuda", 0)))
    task.step([next(batches)], 0)
    task.diagnostics = {}
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = task.step([next(batches)], 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures["gradient_norm"] > 0


def test_gpu_compiled_steps_follow_eager_ones_while_the_teacher_moves():
    def distillation_terms(compiled):
        task, batches = task_and_batches(
            *("model.dropout=0", "train.precision=float32", "distillation.decay=0.5"),
            *("train.batch_size=16", "train.lr=0.1", "train.segmentation_lr=0.1"),
            processes=Processes(torch.device("cuda", 0)),
        )
        terms = []
        for step in range(8):
            if compiled and step == 1:
                task.compile()
            figures = task.step([next(batches), next(batches)], step)
            terms += [figures["embedding_distillation"], figures["stage_distillation"]]
        return torch.stack(terms)

    compiled, eager = distillation_terms(True), distillation_terms(False)
    torch.testing.assert_close(compiled, eager, rtol=0.05, atol=1e-3)


@pytest.mark.parametrize("settings", [(), ("head.sample_rate=0.5", "train.precision=float16")])
def test_gpu_deterministic_runs_end_alike_even_when_resumed(tmp_path, settings):
    settings += ("train.device=cuda", "train.deterministic=true", "model.input_size=32")
    assert run(tmp_path / "whole", *settings) == 0
    assert run(tmp_path / "parts", *settings, "train.max_steps=7") == 0
    assert resume(tmp_path / "parts", *settings) == 0
    assert_identical(tmp_path / "whole", tmp_path / "parts")
    assert not torch.are_deterministic_algorithms_enabled()


def test_gpu_out_of_memory_names_the_setting(tmp_path, capsys):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.005)
    try:
        large = ("model.width=1", "model.input_size=112", "train.batch_size=42")
        assert run(tmp_path, "train.device=cuda", *large) == 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Lower train.batch_size" in capsys.readouterr().err
