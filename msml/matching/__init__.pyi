from .calibrating import calibrate as calibrate
from .gallery import Gallery as Gallery
from .results import Enrolment as Enrolment
from .results import Match as Match
from .saving import save_calibrated as save_calibrated
