"""Settling a model's assumed pixel scaling on faces of the sets that it is to be scored on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from msml.data.pairs import PairSet
from msml.evaluation.embedding import fitted
from msml.evaluation.people import People
from msml.evaluation.study import Study
from msml.evaluation.tasks.ijb import read_face
from msml.evaluation.tasks.ijb_lists import IjbLists

Labelled = tuple[Callable[[int], np.ndarray], Sequence[Any]]
"""A reader of faces by number, and whose each is."""


def settled(study: Study, read: Callable[[int], np.ndarray], people: Sequence[Any]) -> Study:
    """The study, with each `Recognizer` fed as tells these people apart, where that was open."""
    models = dict(study.models)
    for name, model in models.items():
        if hasattr(model, "settled"):
            models[name] = model.settled(_OnDemand(read, model, len(people)), people)
    return replace(study, models=models)


def faces_of_people(*sets: People) -> Labelled:
    faces = [(people.read, at) for people in sets for at in people.positions]
    names = [name for people in sets for name in people.people.tolist()]
    return lambda at: faces[at][0](faces[at][1]), names


def faces_of_pairs(pairs: PairSet) -> Labelled:
    """Two pairs may show one person, but few do."""
    people = np.arange(2 * len(pairs.same))
    people[1::2] -= pairs.same
    return pairs.image, people.tolist()


def faces_of_ijb(lists: IjbLists) -> Labelled:
    return lambda at: read_face(lists, at), lists.templates.tolist()


class _OnDemand(Sequence[np.ndarray]):
    def __init__(self, read: Callable[[int], np.ndarray], model: Any, count: int) -> None:
        self._read, self._model, self._count = read, model, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return fitted(self._model, self._read(range(self._count)[index]))
