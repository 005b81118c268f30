"""Tables of groups and lists of exclusions, as people save them."""

import pytest

from msml.errors import MSMLError
from msml.evaluation.groups import GroupTable
from msml.evaluation.sets import Exclusions


def groups_of(tmp_path, text, column):
    (tmp_path / "g.csv").write_text(text)
    groups = GroupTable(tmp_path / "g.csv", column).split([["ann"], ["bo"]], "the probes")
    return [group for at in (0, 1) for group in groups if groups[group][at]]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("# name,age,sex\nann,old,f\nbo,young,m\n", "age"),
        ("# Sorted by age\n# name age sex\nann old f\nbo young m\n", "age"),
        ("#,name,age\n1,ann,old\n2,bo,young\n", "age"),
        ("# name age\n1 ann old\n2 bo young\n", "age"),
        ("#age,name\nold,ann\nyoung,bo\n", "age"),
        ("# name and age\nname,age,sex\nann,old,f\nbo,young,m\n", "age"),
        ("# ann,young\nann,old\nbo,young\n", None),
        ("name,age,notes\nann,old,hat;scarf;mask\nbo,young,dark;blurred;far\n", "age"),
        ("name;age;notes\nann;old;hat,scarf,a,b\nbo;young;dark,blurred,a,b\n", "age"),
    ],
)
def test_groups_read_alike_however_they_are_saved(tmp_path, text, column):
    assert groups_of(tmp_path, text, column) == ["old", "young"]


def test_a_group_may_hold_a_semicolon(tmp_path):
    assert groups_of(tmp_path, "ann,hat; mask\nbo,cap; mask\n", None) == ["hat; mask", "cap; mask"]


def test_a_comment_that_mentions_the_column_is_no_header(tmp_path):
    with pytest.raises(MSMLError, match="no column 'age'"):
        groups_of(tmp_path, "# name and age\nann,old,f\nbo,young,m\n", "age")


def test_an_exclusion_may_have_a_note(tmp_path):
    (tmp_path / "x.txt").write_text(
        'a/1.jpg\na/2.jpg,twice; see a/4.jpg\n"L, A/3.jpg" # dark\nb/5,,\n'
    )
    excluded = Exclusions([tmp_path / "x.txt"])
    files = ["a/1.jpg", "a/2.jpg", "L, A/3.jpg", "b/5.png", "a/4.jpg", "A/3.jpg"]
    assert [file for file in files if f"set/{file}" in excluded] == files[:4]
