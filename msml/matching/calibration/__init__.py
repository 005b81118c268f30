"""Fitting thresholds that keep a false-accept rate, whatever the cover and quality."""
