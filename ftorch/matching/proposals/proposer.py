"""Stage 2: pose hypotheses from templates and from point pair votes."""

from torch import nn

from ftorch.matching.config import RangeDetectorConfig
from ftorch.matching.hypotheses import Hypotheses
from ftorch.matching.pose.pruning import HypothesisPruner
from ftorch.matching.proposals.indexer import IndexerFactory
from ftorch.matching.proposals.preprocessing import PreprocessedDepth
from ftorch.matching.proposals.template_matching import TemplateProposer
from ftorch.matching.proposals.voting import VotingProposer
from ftorch.matching.templates.depth_atlas import DepthMapAtlas


class Proposer(nn.Module):
    """Joins the best distinct proposals of both sources. Each source has its own slots and its own scale of scores.

    Vehicles get no votes: a scanner resolves too few of their normals, and their templates cover every pose.
    """

    def __init__(
        self, atlas: DepthMapAtlas, config: RangeDetectorConfig, indexer_network: IndexerFactory | None = None
    ) -> None:
        super().__init__()
        self.config, self.pruner = config, HypothesisPruner(atlas.bank)
        self.templates = TemplateProposer(atlas, config, indexer_network)
        self.voting = None if atlas.bank.grounded else VotingProposer(atlas, config)

    def forward(self, images: PreprocessedDepth, *, exhaustive: bool = False, effort: float = 1.0) -> Hypotheses:
        """Propose poses. `exhaustive` and `effort` are as for `RangeDetector`."""
        matches = self.templates(images, exhaustive=exhaustive, effort=effort)
        sources = [self.pruner(matches, self.config.template_pruning, effort=effort)]
        if self.voting is not None:
            sources.append(self.pruner(self.voting(images, effort=effort), self.config.voting_pruning, effort=effort))
        return Hypotheses.cat(sources)
