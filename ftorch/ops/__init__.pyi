from .backend import use_backend as use_backend
from .cooccurrence import best_matches as best_matches
from .cooccurrence import match_scores as match_scores
from .direction_energy import contour_energy as contour_energy
from .lp import lp_fit as lp_fit
from .partitioning import partition as partition
