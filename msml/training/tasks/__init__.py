"""The kinds of training. A new kind is a subclass of `Task`, and a line in `plan.choose_task`."""
