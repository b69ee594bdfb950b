from . import canvas as canvas
from . import detections as detections
from . import features as features
from . import paper as paper
from . import pursuit as pursuit
from . import shapes as shapes
