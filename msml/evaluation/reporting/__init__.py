"""Scores as people read them: the verdict, tables, charts and the page."""
