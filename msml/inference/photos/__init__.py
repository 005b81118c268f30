"""From photos to aligned faces: the detector, alignment, and the one reader of faces."""
