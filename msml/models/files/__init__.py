"""The opened model: its file, input, embedding space, threshold and calibration."""
