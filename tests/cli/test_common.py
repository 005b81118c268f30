import pytest

from msml.cli._common import Parser, run_command
from msml.cli._flags import add_alignment_flags, load_reader
from msml.errors import MSMLError


def run(text, action=load_reader):
    parser, results = Parser(), []
    parser.add_argument("--fill")
    parser.add_argument("--pairs", nargs="+")
    add_alignment_flags(parser)
    code = run_command(parser, lambda args: results.append(action(args)), text.split())
    return code or results[0]


@pytest.mark.parametrize("text", ["--fill black --fill=white", "--align --no-align"])
def test_an_option_given_twice_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        run(text)
    assert "given twice" in capsys.readouterr().err


def test_help_shows_the_everyday_flags_before_the_experts(capsys):
    with pytest.raises(SystemExit):
        run("--help")
    everyday, experts = capsys.readouterr().out.split("options:")[1].split("(for experts):")
    assert "--pairs" in everyday and "--no-align" in everyday
    assert "--template" in experts and "--template" not in everyday


def test_lists_are_joined_and_a_repeat_is_harmless():
    args = run("--pairs a b --fill x --pairs c --fill x --no-align", lambda args: args)
    assert (args.pairs, args.fill, args.align) == (["a", "b", "c"], "x", False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--detector absent.onnx", "absent.onnx"),
        ("--no-align --detector absent.onnx", "--detector has no effect"),
        ("--detector-score 60", "from 0.3 to 1"),
        ("--smallest-face 2", "10 pixels"),
    ],
)
def test_a_setting_for_the_detector_is_used_or_refused(text, message, capsys):
    assert run(text) == 1
    assert message in capsys.readouterr().err


def test_the_flags_reach_the_detector(detector):
    found = run(f"--detector {detector} --smallest-face 80 --detector-score .8").aligner.detector
    assert (found.smallest_face, found.score) == (80, 0.8)


def test_a_name_in_a_message_cannot_command_the_terminal(capsys):
    def fail(_):
        raise MSMLError("No face in \x1b[2Jann.jpg")

    run("", fail)
    assert "\\x1b[2Jann" in capsys.readouterr().err
