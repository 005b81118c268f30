"""The drawn people, under the name by which earlier programs import them."""

from msml.drawn_people import draw_face

__all__ = ["draw_face"]
