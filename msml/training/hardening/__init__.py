"""Making a trained recogniser cope with occlusion. `command.py` is where it starts."""
