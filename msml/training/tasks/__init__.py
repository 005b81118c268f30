"""The kinds of training. A new kind is a subclass of `Task`, and a line in `choose_task`."""

from msml.config import Config
from msml.training.tasks.base import Task
from msml.training.tasks.recognition import Classify, Distil
from msml.training.tasks.segmentation import Segment


def choose_task(config: Config) -> type[Task]:
    # Here, since these build on the tasks of this package.
    from msml.training.hardening.task import Harden, HardenWithLabels

    if config.train.segmentation_only:
        return Segment
    if config.hardening.enabled and config.init is not None:
        return Harden if config.head.kind == "none" else HardenWithLabels
    if config.head.kind == "none":
        return Distil
    return Classify
