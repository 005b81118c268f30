"""Known people in one file: storing, enrolling and searching them."""
