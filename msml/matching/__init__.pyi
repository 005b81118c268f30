from .calibration.run import calibrate as calibrate
from .calibration.run import save_calibrated as save_calibrated
from .gallery.gallery import Gallery as Gallery
from .gallery.results import Enrolment as Enrolment
from .gallery.results import JointMatch as JointMatch
from .gallery.results import Match as Match
from .shared_people import find_shared_people as find_shared_people
