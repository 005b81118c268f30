import cv2
import numpy as np
import pytest

from msml.errors import MSMLError
from msml.inference.photos.alignment import align_face, check_landmarks, similarity_transform
from msml.inference.photos.folders import read_landmarks

TEMPLATE = np.array(
    [
        (38.2946, 51.6963),
        (73.5318, 51.5014),
        (56.0252, 71.7366),
        (41.5493, 92.3655),
        (70.7299, 92.2041),
    ]
)
HEADER = "file,x1,y1,x2,y2,x3,y3,x4,y4,x5,y5\n"
ROW = "数据/café.jpg,0.5,1.5,2.5,3.5,4.5,5.5,6.5,7.5,8.5,9.5\n"


def test_the_transform_is_the_least_squares_one():
    points = TEMPLATE * 3 + np.random.default_rng(0).normal(40, 8, (5, 2))
    system = [row for x, y in points for row in ([x, -y, 1, 0], [y, x, 0, 1])]
    a, b, dx, dy = np.linalg.lstsq(np.array(system), TEMPLATE.ravel(), rcond=None)[0]
    np.testing.assert_allclose(similarity_transform(points), [[a, -b, dx], [b, a, dy]], atol=1e-4)


@pytest.mark.parametrize(("scale", "size"), [(1, 112), (7.3, 112), (2, 56), (1, 224)])
def test_landmarks_land_on_the_template(scale, size):
    points = (TEMPLATE @ [[0.8, 0.6], [-0.6, 0.8]] + (70, 0)) * scale
    rows, columns = np.mgrid[: int(160 * scale), : int(160 * scale)]
    for point, target in zip(points[::2], TEMPLATE[::2], strict=True):
        spot = 255 * np.exp(-((columns - point[0]) ** 2 + (rows - point[1]) ** 2) / 18 / scale**2)
        moments = cv2.moments(align_face(spot.astype(np.uint8), points, size))
        centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
        np.testing.assert_allclose(centre, target * size / 112, atol=0.1)


@pytest.mark.parametrize("shift", [(-150, -200), (300, 401), (700, 650)])
def test_a_large_face_is_cut_as_from_the_whole_shrunk_photo(shift):
    photo = np.random.default_rng(0).integers(256, size=(999, 999, 3), dtype=np.uint8)
    points = TEMPLATE @ [[0.8, 0.6], [-0.6, 0.8]] * 3.5 + shift
    shrunk = photo.reshape(333, 3, 333, 3, 3).mean(axis=(1, 3)).round().astype(np.uint8)
    expected = cv2.warpAffine(shrunk, similarity_transform((points + 0.5) / 3 - 0.5), (112, 112))
    np.testing.assert_allclose(align_face(photo, points), expected.astype(int), atol=3)


def test_a_large_face_does_not_alias():
    stripes = np.zeros((960, 960, 3), np.uint8)
    stripes[:, ::2] = 255
    np.testing.assert_allclose(align_face(stripes, TEMPLATE * 8.3 + 10), 127.5, atol=2)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (TEMPLATE[[1, 0, 2, 4, 3]], "form no face"),
        (TEMPLATE[[0, 1, 3, 4, 2]], "form no face"),
        (TEMPLATE[[0, 1, 2, 4, 3]], "form no face"),
        (TEMPLATE / 112, "in pixels"),
        (TEMPLATE + 200, "outside"),
        (TEMPLATE * np.nan, "finite"),
    ],
)
def test_impossible_landmarks_are_refused(points, message):
    with pytest.raises(MSMLError, match=message):
        check_landmarks(np.zeros((112, 112, 3), np.uint8), points)


def test_a_profile_is_possible():
    check_landmarks(np.zeros((112, 112, 3), np.uint8), TEMPLATE * (0.15, 1))


BY_AXIS = "x1,x2,x3,x4,x5,y1,y2,y3,y4,y5"
ROW_BY_AXIS = "数据/café.jpg,0.5,2.5,4.5,6.5,8.5,1.5,3.5,5.5,7.5,9.5\n"


def table(tmp_path, text):
    (tmp_path / "points.csv").write_bytes(text.encode())
    return read_landmarks(tmp_path / "points.csv", tmp_path, ["数据/café.jpg"])


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROW,
        ROW,
        "\ufeff" + (HEADER + ROW).replace("\n", "\r\n\r\n"),
        (HEADER + ROW).upper(),
        (HEADER + ROW).replace(",", ";").replace(".5", ",5"),
        (HEADER + ROW).replace(",", "\t"),
        (HEADER + ROW).replace(",", "  "),
        "# " + HEADER + "# " + ROW.replace("0.5", "7") + ROW,
        "# Made by hand, on a day\n# and, with, commas\n" + ROW.replace(",", " "),
        *(f"# Landmarks\n# file{mark}{BY_AXIS.replace(',', mark)}\n{ROW_BY_AXIS}" for mark in ", "),
        *(f"#,img,{BY_AXIS}\n1,{ROW_BY_AXIS}".replace(",", mark) for mark in ",\t "),
        f"# {BY_AXIS}\n{ROW_BY_AXIS}".replace(",", " "),
        *(f"none.jpg{f',{gap}' * 10}\n{ROW}" for gap in ("nan", "NA", "#N/A", "None")),
        HEADER + ROW + ROW.replace("café", "half").replace("2.5", "NaN"),
        HEADER.replace("\n", ",notes\n") + ROW.replace("\n", ",blurred; dark;old\n"),
        ROW.replace(",", ";").replace(".5", ",5"),
        "Landmarks\n\n" + HEADER + ".\\" + ROW.replace("/", "\\") + "none.jpg,,,,,,,,,,\n",
        "x1,x2,x3,x4,x5,y1,y2,y3,y4,y5,score,File\n"
        "0.5,2.5,4.5,6.5,8.5,1.5,3.5,5.5,7.5,9.5,1,数据/cafe\u0301.jpg\n",
    ],
)
def test_a_table_reads_alike_however_it_is_saved(tmp_path, text):
    ((name, points),) = table(tmp_path, text).items()
    assert name == "数据/café.jpg"
    np.testing.assert_array_equal(points, np.arange(10).reshape(5, 2) + 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + ROW.replace("2.5", "nan"), "line 2: x2 is 'nan'"),
        (HEADER + ROW.replace(",9.5", ""), "line 2: y5 is ''"),
        (HEADER + ROW.replace(".5", ",5"), "line 2, has over 11 columns"),
        (HEADER + ROW + ROW.replace("2.5", "3"), "line 3: .* twice"),
        ("file,a,b,c,d,e,f,g,h,i,j\n" + ROW, "by the header file,a,b"),
        (f"# file,{BY_AXIS},x6,y6,x0,y0\n{ROW}", "by the header file,x1"),
        (HEADER + ROW + '"' + ROW + ROW, "line 3, opens a quote"),
        (HEADER, "no landmarks"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, text, message):
    with pytest.raises(MSMLError, match=message):
        table(tmp_path, text)


NAMED = ["left_eye", "right_eye", "nose", "mouth_left", "mouth_right"]


@pytest.mark.parametrize(
    "columns",
    [
        {f"{axis}{n}": (n, axis) for axis in "xy" for n in range(5)},
        {f"{NAMED[n]}_{axis}": (n, axis) for n in (0, 1, 3, 4, 2) for axis in "xy"},
        {
            f"{axis} {NAMED[n]}": (own, axis)
            for n, own in enumerate([1, 0, 2, 4, 3])
            for axis in "yx"
        },
    ],
    ids=["from 0", "the nose last", "the person's own left"],
)
def test_the_header_says_which_point_is_which(tmp_path, columns):
    values = ",".join(str(TEMPLATE[n, "xy".index(axis)]) for n, axis in columns.values())
    found = table(tmp_path, f"file,{','.join(columns)}\na.jpg,{values}\nTotal,{values}\n")
    assert list(found) == ["a.jpg"]
    np.testing.assert_array_equal(found["a.jpg"], TEMPLATE)
