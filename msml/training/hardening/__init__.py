"""Teaching a trained recogniser to cope with covered faces, and never making it worse."""
