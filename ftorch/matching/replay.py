"""The detector on CUDA: static shapes, replayed as CUDA graphs, and one synchronization for each pass."""

from collections.abc import Hashable
from itertools import chain
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ftorch.geometry.sensors import Sensor
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.passes import BufferOverflowError, Pass, finish_search
from ftorch.matching.pose.verifier import VerifiedPoses
from ftorch.matching.proposals.preprocessing import PreprocessedDepth, RangeImages
from ftorch.ops.cuda_graphs import GraphCache
from ftorch.ops.detection.images import can_project_in_kernels

if TYPE_CHECKING:
    from ftorch.matching.detector import RangeDetector


class GraphRunner:
    """One detector's CUDA graphs, and the capacity that its images have needed so far."""

    def __init__(self) -> None:
        self.graphs, self.capacity = GraphCache(), 1

    def is_applicable(self, detector: "RangeDetector", images: RangeImages) -> bool:
        """Whether every step has its kernel, and no code of the user's runs, which a replay would skip."""
        modules = (module for stage in detector.children() for module in stage.modules())
        return can_project_in_kernels(images.depth, images.sensor) and all(map(_is_built_in, modules))

    def search(self, detector: "RangeDetector", images: RangeImages) -> tuple[PreprocessedDepth, VerifiedPoses]:
        """The preprocessed images, which the next call overwrites, and the poses that reach `min_score`."""
        while True:
            try:
                return self._search(detector, images)
            except BufferOverflowError:
                self.capacity *= 2
                self.graphs.clear()

    def refine(
        self, detector: "RangeDetector", images: RangeImages, rows: ScoredPoses
    ) -> tuple[PreprocessedDepth, VerifiedPoses]:
        """The preprocessed images, and `rows` after local refinement. The next call may overwrite both."""

        def run_stages(depth: Tensor, *columns: Tensor) -> tuple[PreprocessedDepth, VerifiedPoses]:
            preprocessed = detector.preprocessor(RangeImages(depth, images.sensor))
            given = ScoredPoses(**dict(zip(rows.columns(), columns, strict=True)), batch_size=rows.batch_size)
            refined = detector.refiner.refine_given_poses(preprocessed, given, multistart=False)
            return preprocessed, detector.verifier.verify_rows(preprocessed, refined)

        if not len(rows) or not self.is_applicable(detector, images):
            return run_stages(images.depth, *rows.columns().values())
        key = "refine", _identify_stages(detector, images.sensor)
        return self.graphs.run(key, run_stages, images.depth, *rows.columns().values())

    def _search(self, detector: "RangeDetector", images: RangeImages) -> tuple[PreprocessedDepth, VerifiedPoses]:
        depth, sensor, capacity = images.depth, images.sensor, self.capacity
        plan = detector.proposer.templates.make_static_plan(sensor, (depth.shape[2], depth.shape[3]), capacity)
        key = "search", capacity, detector.exhaustive, detector.effort, _identify_stages(detector, sensor)

        def run_stages(depth: Tensor, mask: Tensor) -> Pass:
            return detector.run_pass(detector.preprocessor(RangeImages(depth, sensor, mask[:, None], plan)))

        def run_pass(mask: Tensor) -> Pass:
            return self.graphs.run(key, run_stages, depth, mask)

        first = run_pass(torch.ones_like(depth[:, 0], dtype=torch.bool) if images.mask is None else images.mask[:, 0])
        return first.images, finish_search(detector, first, run_pass, detector.get_min_score())


def _identify_stages(detector: "RangeDetector", sensor: Sensor) -> Hashable:
    """What a graph of the stages depends on, apart from its inputs. Weights that change in place are read anew."""
    addresses = tuple(tensor.data_ptr() for tensor in chain(detector.parameters(), detector.buffers()))
    return sensor, addresses, tuple(vars(module).get("config") for module in detector.modules())


def _is_built_in(module: nn.Module) -> bool:
    is_patched = "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks
    return type(module).__module__.startswith(("ftorch.", "torch.nn.modules.")) and not is_patched
