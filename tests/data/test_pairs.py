import hashlib
import json
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from msml.data.pairs import load_pairs, write_pairs
from msml.errors import MSMLError
from tests.data.builders import decode, encode, jpeg, noise, write_files

EXPECTED = json.loads((Path(__file__).parents[1] / "fixtures/formats/expected.json").read_text())
PHOTOS = {
    "Ann_Lee/Ann_Lee_0001.jpg": jpeg(0),
    "Ann_Lee/Ann_Lee_0012.JPG": jpeg(1),
    "José/José_0002.png": encode(noise(2), "PNG"),
}
LIST = "1\t1\nAnn_Lee\t1\t12\nAnn_Lee\t12\tJosé\t2\n"


@pytest.mark.parametrize("name", EXPECTED["bins"])
def test_every_form_of_bin(formats, name):
    pairs, expected = load_pairs(formats / name), EXPECTED["bins"][name]
    assert [hashlib.sha256(image).hexdigest() for image in pairs.images] == expected["sha256"]
    assert (pairs.same.dtype, pairs.same.tolist()) == (bool, expected["issame"])
    assert pairs.name == Path(name).stem
    np.testing.assert_array_equal(pairs.image(11), decode(pairs.images[11]))


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("flags", [[1, 0], np.array([1, 0]), list(np.array([1, 0], np.int32))])
def test_every_protocol_and_integer_flags(tmp_path, protocol, flags):
    images = [jpeg(seed) for seed in range(4)]
    arrays = [np.frombuffer(image, np.uint8).copy() for image in images]
    (tmp_path / "a.bin").write_bytes(pickle.dumps([arrays, flags], protocol))
    pairs = load_pairs(tmp_path / "a.bin")
    assert (pairs.images, pairs.same.tolist()) == (images, [True, False])


def test_what_we_write_is_a_plain_pickle(tmp_path):
    write_pairs(tmp_path / "a.bin", [jpeg(0), jpeg(1)], np.array([True]))
    assert pickle.loads((tmp_path / "a.bin").read_bytes()) == ([jpeg(0), jpeg(1)], [True])


def test_12000_images_take_about_the_size_of_their_file(tmp_path):
    image = encode(noise(0, 112, 112), quality=20)
    write_pairs(tmp_path / "a.bin", (bytearray(image) for _ in range(12_000)), [True] * 6000)
    tracemalloc.start()
    load_pairs(tmp_path / "a.bin")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * (tmp_path / "a.bin").stat().st_size


def test_a_pickle_runs_nothing(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "a.bin").write_bytes(pickle.dumps(([Touch(), Touch()], [True])))
    with pytest.raises(MSMLError, match=r"a\.bin.*io\.open"):
        load_pairs(tmp_path / "a.bin")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (([b"a", b"b", b"c"], [True]), "need 2 images, not 3"),
        (([], []), "no pairs"),
        (([b"a", b"b"], [2]), "not true or false"),
        ((["a.jpg", "b.jpg"], [True]), "not the bytes"),
        (([np.zeros(4)] * 2, [True]), "an array of"),
        ({"images": []}, "no pair file"),
    ],
)
def test_other_pickles_are_refused(tmp_path, content, message):
    (tmp_path / "a.bin").write_bytes(pickle.dumps(content))
    with pytest.raises(MSMLError, match=rf"a\.bin.*{message}"):
        load_pairs(tmp_path / "a.bin")


def test_a_damaged_image_is_named(tmp_path):
    write_pairs(tmp_path / "a.bin", [jpeg(0), jpeg(1)[:800]], [True])
    with pytest.raises(MSMLError, match=r"a\.bin, image 1"):
        load_pairs(tmp_path / "a.bin").image(1)


@pytest.mark.parametrize(
    "text",
    [
        LIST,
        "\ufeff" + LIST.replace("\n", "\r\n\r\n"),
        LIST.replace("\t", ";"),
        LIST.replace("\t", "  "),
        LIST.replace("\t", " ", 3),
        LIST.upper(),
        LIST.replace("é", "e\u0301"),
        LIST.partition("\n")[2],
        'name,n1,n2,\n"Ann_Lee",1.0,0012,\nAnn_Lee,12,José,2\n,,,\n',
    ],
)
def test_a_pair_list_reads_alike_however_it_is_saved(tmp_path, text, caplog):
    pairs = load_pairs(write_files(tmp_path / "lfw", PHOTOS | {"Pairs.txt": text.encode()}))
    first, second, third = PHOTOS.values()
    assert pairs.images == [first, second, second, third]
    assert (pairs.name, pairs.same.tolist(), caplog.text) == ("lfw", [True, False], "")


def test_a_list_shorter_than_it_announces_is_noted(tmp_path, caplog):
    load_pairs(write_files(tmp_path, PHOTOS | {"pairs.txt": b"10 300\nAnn_Lee 1 12\n"}))
    assert "announces 6000 pairs but lists 1" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Bob 1 2\nEve 1 2\n", r"line 1: .*Bob.Bob_0001\.jpg does not exist"),
        (b"Ann_Lee 1 12\n\nAnn_Lee 1\n", "line 3: expected"),
        (b"Ann_Lee 1 x\nAnn_Lee 1 12\n", "line 1: expected"),
        (LIST.encode("utf-16"), "UTF-8"),
        (b"", "no pairs"),
    ],
)
def test_a_bad_pair_list_names_the_cause(tmp_path, content, message):
    with pytest.raises(MSMLError, match=message):
        load_pairs(write_files(tmp_path, PHOTOS | {"pairs.txt": content}) / "pairs.txt")


A, B, C = PHOTOS
PATHS = f"{A} {B} 1\n{B} {C} 0\n"
TWO_LINES = "Ann_Lee_0001.jpg 7\nAnn_Lee_0012.jpg 7\nAnn_Lee_0012.jpg 0\nJosé_0002.jpg 0\n"


@pytest.mark.parametrize(
    "text",
    [
        LIST,
        PATHS,
        "\ufeff" + PATHS.replace("/", "\\").replace("\n", "\r\n\r\n"),
        PATHS.upper().replace(" ", "\t"),
        PATHS.replace(" ", "\t", 1),
        f"My pairs;;\nleft;right;same\n./{A};{B};TRUE\n{B};{C};FALSE\n;;\n",
        f",who,a,b,Label,fold\n0,Ann,{A},{B},1.0,0\n1,Ann,{B},{C},0.0,1\n",
        f"1 {A} {B}\n-1 {B} {C}\n",
        f"first,second,different\n{A},{B},0\n{B},{C},1\n",
        f"# first second is_impostor\n{A},{B},no\n{B},{C},yes\n",
        f"a,b,different,note\n(file),(file),(0 or 1)\n{A},{B},0\n{B},{C},1,dark\n",
        f"a,b,different\n{A},{B},same\n{B},{C},different\n",
        f"# same or different\n{PATHS}",
        f"genuine,impostor,label\n{PATHS.replace(' ', ',')}",
        f"#,a,b,label\n1,{A},{B},1\n# 2,{A},{C},0\n3,{B},{C},0\n",
        f"# a b fold label\n{A} {B} 0 1\n{B} {C} 1 0\n",
        f"a,b,label,note\n{A},{B},1,mask; hat\n{B},{C},0,dark; old\n",
        TWO_LINES,
        f"{A} {B} 1E+00\n{B} {C} -1.0\n",
        "file,label\n" + TWO_LINES.replace(" ", ",").replace("7", "1.0"),
    ],
)
def test_every_form_of_list_is_read_apart_from_its_images(tmp_path, text):
    write_files(tmp_path, {"lists/dev.txt": text.encode()})
    pairs = load_pairs(tmp_path / "lists/dev.txt", write_files(tmp_path / "photos", PHOTOS))
    assert pairs.images == [PHOTOS[name] for name in (A, B, B, C)]
    assert pairs.same.tolist() == [True, False]
    with pytest.raises(MSMLError, match=r"does not exist.*--images DIR.*mean .*photos\?"):
        load_pairs(tmp_path / "lists/dev.txt")


@pytest.mark.parametrize("text", [LIST, TWO_LINES])
def test_images_may_lie_in_one_folder(tmp_path, text):
    flat = {Path(name).name: content for name, content in PHOTOS.items()}
    pairs = load_pairs(write_files(tmp_path, flat | {"pairs_CALFW.txt": text.encode()}), lazy=True)
    assert list(pairs.images) == [PHOTOS[name] for name in (A, B, B, C)]
    assert pairs.same.tolist() == [True, False]


def test_paths_may_hold_spaces(tmp_path):
    files = {"Ann Lee/at 2 pm.jpg": jpeg(0), "b.png": jpeg(1)}
    write_files(tmp_path, files | {"pairs.txt": b"Ann Lee/at 2 pm.jpg b.png 0\n"})
    assert load_pairs(tmp_path).images == list(files.values())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{A} {B} 1\n{B} {C} 2\n", "line 2: expected two image files"),
        (f"{A} {B} 1\n{B} {C}\n", "line 2: expected two image files"),
        (f"{A} {B} 1 0\n{B} {C} 0 1\n", "line 1: .* headed 'label'"),
        (f"{A} 1\n{B} 0\n{C} 0\n", "lines 1 and 2.* labels 1 and 0"),
        (f"{A} 1\n{B} 1\n{C} 0\n", "line 3, is half a pair"),
        (f"{A}\n{B}\n", "2 files and no labels"),
    ],
)
def test_a_list_that_could_mean_two_things_is_refused(tmp_path, text, message):
    with pytest.raises(MSMLError, match=message):
        load_pairs(write_files(tmp_path, PHOTOS | {"pairs.txt": text.encode()}))


@pytest.mark.parametrize("mark", ["/", "_"])
def test_labels_that_the_names_contradict_are_not_taken_in_silence(tmp_path, mark, caplog):
    write_files(tmp_path, {f"{who}{mark}{n}.jpg": b"" for who in "abc" for n in (1, 2)})
    rows = "a/1.jpg,a/2.jpg,0\nb/1.jpg,b/2.jpg,0\na/1.jpg,c/1.jpg,1\n".replace("/", mark)

    def same(header):
        return load_pairs(write_files(tmp_path, {"pairs.txt": (header + rows).encode()})).same

    for header in ("", "a,b,label\n"):
        with pytest.raises(MSMLError, match=r"look inverted.*'different'"):
            same(header)
    assert same("a,b,different\n").tolist() == [True, True, False] and not caplog.text
    assert same("a,b,same\n").tolist() == [False, False, True] and "inverted" in caplog.text


def test_folders_of_conditions_say_nothing_of_the_labels(tmp_path):
    files = dict.fromkeys(["masked/1.jpg", "bare/1.jpg", "bare/2.jpg"], b"")
    rows = b"masked/1.jpg bare/1.jpg 1\nbare/1.jpg bare/2.jpg 0\n"
    assert load_pairs(write_files(tmp_path, files | {"pairs.txt": rows})).same.tolist() == [1, 0]
