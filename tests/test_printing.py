from msml.terminal import format_table, printable


def test_names_lie_left_and_figures_right_and_both_stay_as_given():
    table = format_table(["Name", "Share"], [["007", "1.50"], ["1e3", None]])
    assert table.splitlines() == ["Name      Share", "007        1.50", "1e3           -"]


def test_escape_codes_and_line_breaks_are_spelled_out():
    assert printable("\x1b[2Ja\nb\u202e 数é") == r"\x1b[2Ja\nb\u202e 数é"
    assert "\x1b" not in format_table(["\x1b[1m"], [["\x1b[2J"]])


def test_a_table_without_rows_is_its_header():
    assert format_table(["Name", "Share"], []).split() == ["Name", "Share"]
