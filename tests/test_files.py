import os
import subprocess
import sys

import pytest

from msml.errors import MSMLError
from msml.files import UnusedNames, atomic_path, check_outside, check_writable, write_file
from msml.parallel import map_in_threads
from msml.tables import whole_number


def test_of_two_writers_at_once_the_last_to_finish_wins_whole(tmp_path):
    with atomic_path(tmp_path / "out") as partial, partial.open("w", buffering=1) as slow:
        slow.write("slow\n")
        write_file(tmp_path / "out", "a quick and longer one\n")
        assert (tmp_path / "out").read_text() == "a quick and longer one\n"
        slow.write("writer\n")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["slow\nwriter\n"]


def test_a_failure_leaves_only_the_old_file(tmp_path):
    write_file(tmp_path / "out", b"old")
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "out") as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(os.name != "posix", reason="needs to ask whether a process lives")
def test_what_a_dead_writer_left_is_cleared_and_a_living_ones_is_not(tmp_path):
    dies = (
        "import os, sys\nfrom msml.files import atomic_path\n"
        "with atomic_path(sys.argv[1]) as p:\n p.write_text('dead'); os._exit(0)"
    )
    with atomic_path(tmp_path / "living") as partial:
        partial.write_text("living")
        for _ in range(2):
            subprocess.run([sys.executable, "-c", dies, tmp_path / "dead"], check=True)
    assert sorted(file.read_text() for file in tmp_path.iterdir()) == ["dead", "living"]


def test_a_written_file_has_the_usual_permissions(tmp_path):
    write_file(tmp_path / "ours", b"")
    (tmp_path / "plain").write_bytes(b"")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("name", ["file/out", "folder", "x" * 300])
@pytest.mark.parametrize("write", [check_writable, lambda path: write_file(path, b"")])
def test_an_impossible_target_is_named(tmp_path, name, write):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    with pytest.raises(MSMLError, match=f"Cannot write .*{name[-3:]}"):
        write(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["file", "folder"]


def test_names_differ_on_every_file_system():
    given = ["a", "a-2", "A", "a", "a-2", "é", "e\u0301"]
    expected = ["a", "a-2", "A-3", "a-4", "a-2-2", "é", "e\u0301-2"]
    assert list(map(UnusedNames().claim, given)) == expected


def test_threads_keep_the_order_and_run_only_a_little_ahead():
    items = iter(range(1000))
    results = map_in_threads(lambda number: -number, items, threads=2)
    assert [next(results) for _ in range(5)] == [0, -1, -2, -3, -4]
    assert next(items) < 20


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
@pytest.mark.parametrize("private", [False, True])
def test_a_file_keeps_its_mode_and_a_private_one_is_never_open(tmp_path, private):
    (tmp_path / "plain").touch()
    expected = 0o600 if private else (tmp_path / "plain").stat().st_mode & 0o777
    with atomic_path(tmp_path / "out", private) as partial:
        assert partial.stat().st_mode & 0o777 == expected
        partial.chmod(0o600)  # As safetensors leaves it.
    assert (tmp_path / "out").stat().st_mode & 0o777 == expected
    (tmp_path / "out").chmod(0o440)
    write_file(tmp_path / "out", b"new", private)
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o440


def test_an_output_is_kept_out_of_its_inputs(tmp_path):
    write_file(tmp_path / "in/1.jpg", b"")
    (tmp_path / "link").symlink_to("in")
    check_outside(tmp_path / "in-2", [tmp_path / "in", tmp_path / "absent"])
    for output, source in [("link/new/a", "in"), ("in", "link"), ("link/1.jpg", "in/1.jpg")]:
        with pytest.raises(MSMLError, match="input"):
            check_outside(tmp_path / output, tmp_path / source)


@pytest.mark.parametrize(
    ("cell", "number"),
    [
        ("1.0", 1),
        ("1E+00", 1),
        ("0.000000000000000000e+00", 0),
        ("1.5e+00", None),
        ("1e9999", None),
    ],
)
def test_whole_numbers_as_programs_save_them(cell, number):
    assert whole_number(cell) == number
