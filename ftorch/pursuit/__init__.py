"""Robust L^p matching pursuit: an image as a few shifted templates, which may be partly occluded."""

from ftorch.pursuit.atoms import Atoms, Pursuit
from ftorch.pursuit.config import PursuitConfig
from ftorch.pursuit.loss import lp_loss
from ftorch.pursuit.pursue import MatchingPursuit, matching_pursuit

__all__ = ["Atoms", "MatchingPursuit", "Pursuit", "PursuitConfig", "lp_loss", "matching_pursuit"]
