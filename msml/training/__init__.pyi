from .hardening.command import HardeningResult as HardeningResult
from .hardening.command import NotImprovedError as NotImprovedError
from .hardening.command import harden as harden
from .optim import MaxClipGradScaler as MaxClipGradScaler
from .plan import Plan as Plan
from .run import TrainingResult as TrainingResult
from .run import plan_training as plan_training
from .run import train as train
