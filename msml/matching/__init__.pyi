from .calibration.calibrating import calibrate as calibrate
from .calibration.saving import save_calibrated as save_calibrated
from .gallery.gallery import Gallery as Gallery
from .gallery.results import Enrolment as Enrolment
from .gallery.results import JointMatch as JointMatch
from .gallery.results import Match as Match
from .overlap import find_shared_people as find_shared_people
