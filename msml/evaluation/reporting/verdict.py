"""A scoreboard's answer in a few sentences: which model is better, and what to beware of."""

from collections.abc import Collection, Iterator

from msml.evaluation.conditions import AS_GIVEN
from msml.evaluation.reporting.labels import KINDS, Labels, headline_label, listed, names_its_sets
from msml.evaluation.scoreboard import Case, Scoreboard
from msml.metrics.roc import rate_key

_AT_FIXED = "At the fixed threshold, which a deployed system keeps,"
_HARMS = {
    "false_accepts": "accepts more impostors",
    "false_accepts_both_covered": "accepts more impostors with both faces occluded",
    "false_matches": "gives more impostors a name",
}
_MOST_CASES, _MOST_SETTINGS = 3, 4
_Changes = dict[Case, float]


def verdict(board: Scoreboard, labels: Labels) -> list[str]:
    """Short paragraphs: each model beside the first, or a single one by itself, then warnings."""
    writer, (first, *others) = _Writer(board, labels), board.names
    if not board.has_headline:
        paragraphs = ["These pairs are all of one kind, so they cannot say how good a model is."]
    else:
        paragraphs = [] if others else [" ".join(writer.against_clean(first))]
        for name in others:
            paragraphs += [" ".join(writer.against_first(name)), writer.at_fixed_threshold(name)]
    paragraphs += [*map(writer.worst_far, board.names), *writer.warnings()]
    return [*filter(None, paragraphs), *map(writer.seeds, labels.groups)]


class _Writer:
    def __init__(self, board: Scoreboard, labels: Labels) -> None:
        self._board, self._labels = board, labels
        self._headline = headline_label(board) if board.far else headline_label(board).lower()
        self._at_fixed = "true_identifications" if board.headline == "rank_1" else "true_accepts"

    def against_first(self, name: str) -> Iterator[str]:
        board = self._board
        ours, theirs = self._labels.rows[name], self._labels.rows[board.names[0]]
        better, worse, unclear = self._changes(name, "versus_first", board.headline)
        by = f"By {self._headline},"
        for word, changes in ("better", better), ("worse", worse):
            if changes:
                yield f"{by} {ours} is {word} than {theirs} {self._where_and_how_much(changes)}."
        if better or worse:
            yield "That is beyond noise." + " The other differences are within it." * bool(unclear)
        elif unclear:
            yield f"{by} neither {ours} nor {theirs} is better beyond noise."
        else:
            yield f"There are too few {KINDS[board.kind][1]} to tell {ours} from {theirs}."

    def at_fixed_threshold(self, name: str) -> str:
        """A model can lead at a refitted threshold, and gain nothing at the deployed one."""
        better = self._changes(name, "versus_first", self._board.headline)[0]
        more, fewer, level = self._changes(name, "versus_first", self._at_fixed)
        findings = {
            "recognises more genuine probes": list(more),
            "recognises fewer genuine probes": list(fewer),
            "has no gain beyond noise": [case for case in level if case in better],
        }
        for key, harm in _HARMS.items():
            findings[harm] = list(self._changes(name, "versus_first", key)[0])
        said = [f"{what} {self._where(cases)}" for what, cases in findings.items() if cases]
        return f"{_AT_FIXED} {self._labels.rows[name]} {'; it '.join(said)}." if said else ""

    def against_clean(self, name: str) -> Iterator[str]:
        board, ours = self._board, self._labels.rows[name]
        clean = board.cases[0].clean
        if (value := board.figures[name, clean][board.headline]) is not None:
            yield f"{ours} reaches {value:.1%} {self._headline} {self._where([clean])}."
        for opening, key in ("It", board.headline), (f"{_AT_FIXED} it", self._at_fixed):
            if drops := self._changes(name, "versus_bare", key)[1]:
                yield f"{opening} drops {self._where_and_how_much(drops)}."

    def worst_far(self, name: str) -> str:
        """The highest FAR at a calibration, or at a fixed threshold if twice the headline's."""
        board, rule = self._board, self._board.study.calibrated_rule(name)
        prefix, ours = "calibrated_" if rule else "", self._labels.rows[name]
        rates = [
            (far, both, case)
            for case in board.cases
            for ending, both in (("", ""), ("_both_covered", ", with both faces occluded"))
            if (far := board.figures[name, case].get(f"{prefix}false_accepts{ending}")) is not None
        ]
        if not rates:
            return ""
        far, both, case = max(rates, key=lambda each: each[0])
        found = f"accepts {1000 * far:.1f} in 1,000 impostors {self._where([case])}{both}."
        if rule and rule.far:
            return f"{ours} is calibrated for {1000 * rule.far:.3g} in 1,000, and at worst {found}"
        is_high = not rule and board.far and far > 2 * board.far
        return f"At worst, the fixed threshold of {ours} {found}" if is_high else ""

    def warnings(self) -> Iterator[str]:
        board = self._board
        unmeasurable = {key for row in board.figures.values() for key in row["unmeasurable_rates"]}
        if board.far and rate_key(board.far) in unmeasurable:
            yield "There are too few impostor pairs to measure that FAR."
        if board.left_out:
            what = "pair(s)" if board.kind == "pairs" else "photo(s)"
            yield f"{len(board.left_out):,} {what} are left out, since no face was found."

    def seeds(self, first: str) -> str:
        """Which runs a group of seeds is made of, and which settings set it apart."""
        study, labels = self._board.study, self._labels
        made = {name: study.provenance(name) for name in study.seed_groups[first]}
        runs = listed([f"{labels.models[name]} (seed {each.seed})" for name, each in made.items()])
        others = [study.traits(n) for n in self._board.names if study.provenance(n).settings]
        own = [
            f"{key}={value}"
            for key, value in study.traits(first).items()
            if any(other.get(key, value) != value for other in others)
        ]
        shown = [*own[:_MOST_SETTINGS], *["more"] * (len(own) > _MOST_SETTINGS)]
        text = f"{labels.rows[first]} is the mean of {runs}"
        text += f", with {listed(shown)}." if own else "."
        versions = dict.fromkeys(str(v) for each in made.values() for v in each.versions.values())
        if len(versions) > 1:
            text += f" They were trained under different versions: {'; '.join(versions)}."
        return text

    def _changes(self, name: str, versus: str, key: str) -> tuple[_Changes, _Changes, _Changes]:
        """A figure's differences by case: up beyond noise, down beyond noise, and within noise."""
        up, down, unclear = _Changes(), _Changes(), _Changes()
        for case in self._board.cases:
            if change := (self._board.figures[name, case][versus] or {}).get(key):
                side = up if change["low"] > 0 else down if change["high"] < 0 else unclear
                side[case] = change["difference"]
        return up, down, unclear

    def _where_and_how_much(self, changes: _Changes) -> str:
        points = 100 * max(map(abs, changes.values()))
        amount = f"{'up to ' * (len(changes) > 1)}{points:.{2 if points < 0.1 else 1}f}"
        return f"{self._where(changes)}, by {amount} points"

    def _where(self, cases: Collection[Case]) -> str:
        board, places = self._board, []
        what = "sets and conditions" if len(board.tasks) > 1 else "conditions"
        if len(cases) == len(board.cases) > 2:
            return f"in all {len(cases)} {what}"
        if len(cases) > _MOST_CASES:
            return f"in {len(cases)} of the {len(board.cases)} {what}"
        for task, condition in cases:
            on_set = f"on {self._labels.sets[task.set_name]}"
            if condition is AS_GIVEN:
                places.append(on_set if names_its_sets(board) else "on the faces as given")
            else:
                occluder = condition.name.replace("_", " ")
                places.append(f"{on_set} " * (len(board.tasks) > 1) + f"under {occluder}")
        return listed(places)
