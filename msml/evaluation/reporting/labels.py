"""What models, sets and figures are called when they are printed."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from msml.errors import MSMLError, choices_hint
from msml.evaluation.conditions import AS_GIVEN
from msml.evaluation.scoreboard import Case, Scoreboard
from msml.evaluation.study import Study
from msml.evaluation.tasks.base import ScoringTask
from msml.hub import is_hub_name
from msml.terminal import printable

_SUFFIX = re.compile(r"\.(onnx|safetensors|pth?|tar|bin|rec|txt|csv|tsv|lst|list)$", re.IGNORECASE)
_SEED_NUMBER = re.compile(r"[-_/ .,]*((?<![a-z])(seed|s)[-_= ]?)?\d+", re.IGNORECASE)
_KNOWN_BY_THEIR_FOLDER = ("model", "backbone", "train", "pairs")
KINDS = {
    "pairs": ("Listed pairs", "pairs"),
    "all_pairs": ("All against all", "probes"),
    "identify": ("Identification", "probes"),
    "ijb": ("IJB", "template pairs"),
}
"""For each kind of task, its title and what it counts."""


class Labels:
    """Short names for the models and sets: the user's, or else the ends of their paths.

    `rows` has those of the tables and charts, where a group of seeds goes by its first model.
    """

    def __init__(
        self, study: Study, tasks: Sequence[ScoringTask], given: Mapping[str, str]
    ) -> None:
        self.models = _shortened(list(study.models))
        sets = [name for task in tasks for name in (task.set_name, task.source)]
        self.sets = _shortened(list(dict.fromkeys(sets)), are_paths=True)
        groups = {first: seeds for first, seeds in study.seed_groups.items() if seeds[1:]}
        self.groups, usual = _group_names(groups, self.models), dict(self.models)
        kinds = (self.models, self.sets, self.groups)
        named = [(kind, *each) for kind in kinds for each in kind.items()]
        for key, label in given.items():
            meant = [
                (kind, name)
                for kind, name, short in named
                if (key == short if kind is self.groups else _is_named(key, name, short))
            ]
            if not (meant and label.strip()):
                hint = choices_hint(key, [name for _, name, _ in named])
                raise MSMLError(f"--label needs a model or a set, '=' and a label for it. {hint}")
            for kind, name in meant:
                kind[name] = printable(label.strip())
        self.rows = dict(self.models)
        for first, seeds in groups.items():
            if own := [self.rows[name] for name in seeds if self.rows[name] != usual[name]]:
                self.groups[first] = _shared_name([[label] for label in own])
            self.rows = {name: label for name, label in self.rows.items() if name not in seeds}
            self.rows[first] = f"{self.groups[first]} ({len(seeds)} seeds)"
        for kind in (self.rows, self.sets):
            shown = list(kind.values())
            if twice := [label for label in shown if shown.count(label) > 1]:
                raise MSMLError(f"Two are labelled '{twice[0]}'. Give each a --label of its own.")

    def case(self, board: Scoreboard, case: Case) -> str:
        """A case's label. Faces as given may be occluded, so they go by their set's name."""
        task, condition = case
        name = self.sets[task.set_name]
        if condition is AS_GIVEN:
            return name if names_its_sets(board) else "as given"
        return f"{name}, " * (len(board.tasks) > 1) + printable(condition.name.replace("_", " "))

    def title(self, board: Scoreboard) -> str:
        task_title, counted = KINDS[board.kind]

        def with_count(task: ScoringTask) -> str:
            impostors = task.details.get("strangers")
            more = f", and {impostors:,} of impostors" if impostors else ""
            return f"{self.sets[task.set_name]} ({task.count:,} {counted}{more})"

        first, title = board.tasks[0], listed([with_count(task) for task in board.tasks])
        if any(task.source != task.set_name for task in board.tasks):
            title += f" against {self.sets[first.source]}"
        if distractors := first.details.get("distractors"):
            title += f", among {distractors:,} distractors"
        return f"{task_title}: {title}"


def names_its_sets(board: Scoreboard) -> bool:
    return len(board.tasks) > 1 or board.tasks[0].set_name != board.tasks[0].source


def headline_label(board: Scoreboard) -> str:
    if board.far:
        return f"TAR at FAR {rate_label(board.far)}"
    return {"accuracy": "Accuracy", "rank_1": "Rank-1"}[board.headline]


def uncertainty(board: Scoreboard) -> str:
    """What the bars and brackets around the headline's figures are."""
    if not board.has_seeds:
        return "with 95% intervals"
    has_single = min(map(len, board.study.seed_groups.values())) == 1
    return "mean and standard deviation over seeds" + ", or one run's 95% interval" * has_single


def rate_label(rate: float) -> str:
    """`1e-3`, as papers write it."""
    return re.sub(r"\.?0*e-0?", "e-", f"{rate:.3e}")


def listed(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"


def _is_named(key: str, name: str, short: str) -> bool:
    return key in (name, short) or Path(key).expanduser().resolve() == Path(name).resolve()


def _group_names(groups: Mapping[str, Sequence[str]], labels: Mapping[str, str]) -> dict[str, str]:
    """`gate` for `gate-0` and `gate-1`. Where that would not tell groups apart, all are listed."""

    def spellings(name: str) -> list[str]:
        longer = [printable(end) for end in _endings(name) if len(end) > len(labels[name])]
        return [labels[name], *longer]

    found = {first: _shared_name(list(map(spellings, seeds))) for first, seeds in groups.items()}
    taken = [*found.values(), *labels.values()]
    return {
        first: name if taken.count(name) == 1 else " + ".join(labels[n] for n in groups[first])
        for first, name in found.items()
    }


def _shared_name(spellings: Sequence[Sequence[str]]) -> str:
    """What a spelling of each has in common with the others, but for one number."""
    if len({own[0] for own in spellings}) == 1:
        return spellings[0][0]
    stems = [
        [
            (text[: number.start()] + text[number.end() :]).strip("-_/ .,")
            for text in own
            for number in _SEED_NUMBER.finditer(text)
        ]
        for own in spellings
    ]
    shared = (stem for stem in stems[0] if stem and all(stem in own for own in stems))
    return next(shared, " + ".join(own[0] for own in spellings))


def _shortened(names: Sequence[str], are_paths: bool = False) -> dict[str, str]:
    """The least of each path's end that tells it from the others."""
    endings = {
        name: _endings(name) if are_paths or os.path.lexists(name) or is_hub_name(name) else [name]
        for name in names
    }
    labels = {}
    for name, own in endings.items():
        taken = {ending for other in names if other != name for ending in endings[other]}
        labels[name] = printable(next((ending for ending in own if ending not in taken), name))
    return labels


def _endings(path: str) -> list[str]:
    """Ever longer ends of a path, each without its suffix first."""
    parts = list(Path(path).parts) or [path]
    stems = [*parts[:-1], _SUFFIX.sub("", parts[-1]) or parts[-1]]
    if len(stems) > 1 and stems[-1] in _KNOWN_BY_THEIR_FOLDER:
        stems.pop()
    return [
        Path(*each[-length:]).as_posix()
        for length in range(1, len(parts) + 1)
        for each in (stems, parts)
        if length > 1 or each is stems or stems[-1] in parts[-1]
    ]
