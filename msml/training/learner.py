"""Until tests/training/test_harden.py calls `Task.build`."""

from msml.training.tasks.base import Task


def Learner(task: Task) -> Task:
    vars(task).update(vars(task.build(task.setup)))
    return task
