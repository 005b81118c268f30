"""What a run keeps on disk: its folder, checkpoints and logs, and how it resumes."""
