"""The detector that users call."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor, nn

from ftorch.core.checks import check_choice, check_images, check_shape
from ftorch.core.files import PathLike, load_model, save_model
from ftorch.core.precision import FixedDtypeModule, disable_mixed_precision
from ftorch.geometry.sensors import PinholeSensor, Sensor, SphericalSensor
from ftorch.matching import cooccurrence
from ftorch.matching.config import RangeDetectorConfig
from ftorch.matching.cooccurrence import PaperMatcher, PaperNetworks
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.passes import Pass, finish_search, select_poses
from ftorch.matching.pose.boxes import estimate_boxes
from ftorch.matching.pose.masks import iterate_visible_pixels
from ftorch.matching.pose.refinement import Refiner
from ftorch.matching.pose.suppression import Suppressor
from ftorch.matching.pose.verifier import VerifiedPoses, Verifier
from ftorch.matching.proposals.indexer import Indexer, IndexerFactory
from ftorch.matching.proposals.preprocessing import PreprocessedDepth, Preprocessor, RangeImages
from ftorch.matching.proposals.proposer import Proposer
from ftorch.matching.replay import GraphRunner
from ftorch.matching.results import Detections, make_detections, to_object_poses
from ftorch.matching.scale import find_scale_mismatches
from ftorch.matching.static import StaticDetector
from ftorch.matching.templates.bank import TemplateBank
from ftorch.matching.templates.depth_atlas import DepthMapAtlas
from ftorch.matching.weights import load_shipped_weights, migrate_weights

METHODS = ("default", "paper")
MIN_SCORE = 0.5
MAX_DETECTIONS = 4096

# The maximum numbers of images, of pixels, and of images times labels times effort that are processed together.
_CPU_CHUNK_LIMITS, _GPU_CHUNK_LIMITS = (16, 1 << 18, 64), (64, 1 << 25, 256)

Sensors = Sensor | Sequence[Sensor]


class RangeDetector(FixedDtypeModule):
    """Finds a bank's objects in range images, with their labels and 6-DoF poses.

    The five stages are the submodules `preprocessor`, `proposer`, `refiner`, `verifier` and `suppressor`. Each takes
    the record that the one before it returns, and can be called alone or replaced.

    Args:
        bank: From `ftorch.render_templates`.
        min_score: Lower detections are dropped. The default is 0.5, or the paper's 0.6 for its method.
        method: `"default"`, or `"paper"` for the 1997 co-occurrence method as published.
        exhaustive: Match every template in every window, without the indexer.
        effort: Scales the number of hypotheses that are checked. Raise it to find more partly occluded objects.
        weights: The `state_dict` of a detector with the same bank. Without it, the indexer is the bank's SVD and the
            verifier has its shipped weights.
        config: The tuned values.
        indexer_network: A replacement for the class `Indexer`, which is called for each group of objects of similar
            size. Its subclasses start from the SVD too.
        verifier_network: A replacement for `VerifierNetwork`.

    `min_score`, `method`, `exhaustive` and `effort` are attributes, and may be changed between calls.

    >>> import ftorch
    >>> scene = ftorch.synthesis.Scenes(["builtin:tank"], "paper", seed=0)[0]
    >>> detector = RangeDetector(ftorch.render_templates(["builtin:tank"], views="ground"))
    >>> found = detector(scene.depth[None], scene.sensor)
    >>> [detector.names[label] for label in found.labels], round(float(found.poses[0, :3, 3].norm()))
    (['tank'], 85)
    """

    def __init__(
        self,
        bank: TemplateBank,
        *,
        min_score: float | None = None,
        method: str = "default",
        exhaustive: bool = False,
        effort: float = 1.0,
        weights: dict[str, Tensor] | None = None,
        config: RangeDetectorConfig | None = None,
        indexer_network: IndexerFactory | None = None,
        verifier_network: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.min_score, self.method, self.exhaustive, self.effort = min_score, method, exhaustive, effort
        self._check_options()
        self.config, self.atlas = config or RangeDetectorConfig(), DepthMapAtlas(bank)
        self.preprocessor = Preprocessor()
        self.proposer = Proposer(self.atlas, self.config, indexer_network)
        self.refiner = Refiner(self.atlas, self.config)
        self.verifier = Verifier(self.atlas, self.config, verifier_network)
        self.suppressor = Suppressor(bank, self.config)
        self.networks: PaperNetworks | None = None
        self.graph_runner = GraphRunner()
        if weights is None:
            for filters, indexer in self.proposer.templates.iterate_groups():
                if isinstance(indexer, Indexer):
                    indexer.start_from_svd(filters)
            shipped = load_shipped_weights(vehicles=bank.grounded, with_verifier=verifier_network is None)
            self.load_state_dict(self.state_dict() | shipped)
        else:
            if "networks.hidden_bias" in weights:
                self.networks = PaperNetworks(bank, weights["networks.hidden_bias"].shape[1])
            self.load_state_dict(migrate_weights(weights, vehicles=bank.grounded))
        self.to(bank.device)

    @property
    def bank(self) -> TemplateBank:
        """The objects."""
        return self.atlas.bank

    @property
    def names(self) -> tuple[str, ...]:
        """The label of each index in `Detections.labels`."""
        return self.bank.names

    def forward(self, depth: Tensor, sensor: Sensors, *, mask: Tensor | None = None) -> Detections:
        """Detect the objects.

        Args:
            depth: `(B, 1, H, W)` images in meters. Zero, negative, NaN and infinite values mean no return.
            sensor: One sensor, or one for each image.
            mask: `(B, 1, H, W)` bool. Only objects whose visible pixels lie mostly inside it are returned.
        """
        # The work depends on the images' content, so it stays out of a compiled graph. A decorator would cost every
        # program the import of the compiler.
        detect = torch.compiler.disable(self._detect) if torch.compiler.is_compiling() else self._detect
        return detect(depth, sensor, mask)

    @torch.no_grad()
    def refine(self, depth: Tensor, sensor: Sensors, *, poses: Tensor, labels: Tensor, batch: Tensor) -> Detections:
        """Refine and score given poses, which may be about 20 degrees and a quarter of the object's diameter off.

        Args:
            depth: As for `forward`.
            sensor: As for `forward`.
            poses: `(N, 4, 4)` as in `Detections`.
            labels: `(N,)` indices into `names`.
            batch: `(N,)` the image that each pose is in.

        Returns:
            One row for each given pose, in the same order, whatever its score.
        """
        rows = self._make_rows(poses, labels, batch, len(depth))
        order = [rows.batch[:0]]

        def refine_chunk(chunk: RangeImages, start: int) -> Detections:
            images = self.preprocessor(chunk)
            selected, indices = _select_images(rows, start, len(images.depth))
            order.append(indices)
            refined = self.refiner.refine_given_poses(images, selected, multistart=True)
            return self.make_detections(images, self.verifier.verify_rows(images, refined))

        return self._map_chunks(depth, sensor, None, refine_chunk)[torch.cat(order).argsort()]

    @torch.no_grad()
    def render_masks(self, detections: Detections, depth: Tensor, sensor: Sensors) -> Tensor:
        """The `(N, H, W)` bool masks of the pixels in which each detection is visible in its image of `depth`."""
        rows = self._make_rows(detections.poses, detections.labels, detections.batch, len(depth))
        masks = depth.new_zeros(len(rows), *depth.shape[2:], dtype=torch.bool)
        with disable_mixed_precision(depth.device):
            for start, images in self.split_batch(depth, sensor):
                selected, indices = _select_images(rows, start, len(images.depth))
                for row_indices, pixels in iterate_visible_pixels(self.preprocessor(images), self.atlas, selected):
                    masks.flatten(1)[indices[row_indices], pixels] = True
        return masks

    def to_static(self, sensor: Sensor, *, size: tuple[int, int], max_detections: int = 64) -> StaticDetector:
        """The same stages as a module with static shapes and no host synchronization, for `torch.export`.

        Args:
            sensor: Of every image.
            size: Their `(height, width)`.
            max_detections: The number of slots for each image. Each 64 add one pass over crowded images, and enlarge
                the buffers of the template search.

        Returns:
            A module from `(B, 1, H, W)` depth to `StaticDetections`. It shares the detector's weights and options.
        """
        if self.method != "default":
            raise ValueError(f"to_static needs method 'default', not {self.method!r}")
        if len(size) != 2 or min(size) < 1 or not 1 <= max_detections <= MAX_DETECTIONS:
            raise ValueError(
                f"size must be a positive (height, width) and max_detections from 1 to {MAX_DETECTIONS}, not {size} "
                f"and {max_detections}"
            )
        self.check_input(self.bank.radii.new_zeros(()).expand(1, 1, *size), sensor)
        return StaticDetector(self, sensor, (size[0], size[1]), max_detections)

    def run_pass(self, images: PreprocessedDepth) -> Pass:
        """Run stages 2 to 5 once."""
        proposals = self.proposer(images, exhaustive=self.exhaustive, effort=self.effort)
        poses = self.suppressor(self.verifier(self.refiner(proposals, effort=self.effort)))
        return Pass(images, poses, proposals.overflow)

    def find_objects(self, images: PreprocessedDepth, first_pass: VerifiedPoses | None = None) -> VerifiedPoses:
        """Run stages 2 to 5. A crowded image gets further passes, each on the pixels that are still unexplained.

        `first_pass` is the suppressor's result on `images`, if the caller already has it.
        """
        first = self.run_pass(images) if first_pass is None else Pass(images, first_pass, None)
        return finish_search(self, first, lambda mask: self.run_pass(replace(images, search_mask=mask)), 0.0)

    def make_detections(self, images: PreprocessedDepth, poses: VerifiedPoses) -> Detections:
        """Express verified poses as users see them, with probabilities for scores and with their 3D boxes."""
        box_poses, sizes = estimate_boxes(images, self.atlas, poses)
        return replace(
            make_detections(poses, self.bank, images.sensor, images.size),
            scores=poses.scores.sigmoid(),
            visible_fractions=poses.visible_fractions,
            residuals=poses.residuals,
            sizes=sizes,
            box_poses=box_poses,
        )

    def get_min_score(self) -> float:
        """`min_score`, or the method's default."""
        default = cooccurrence.MIN_SCORE if self.method == "paper" else MIN_SCORE
        return default if self.min_score is None else self.min_score

    def save(self, path: PathLike) -> None:
        """Write one self-contained model file. The options are not part of it."""
        weights = {name: value.cpu() for name, value in self.state_dict().items()}
        save_model(path, bank=self.bank.to_plain(), weights=weights)

    @classmethod
    def load(cls, path: PathLike, **options: Any) -> Self:
        """Open a model file or checkpoint on the CPU, running no code from it. `options` are the constructor's."""
        parts = load_model(path)
        try:
            return cls.from_plain(parts, **options)
        except (LookupError, RuntimeError) as error:
            raise ValueError(
                f"{path}: holds no complete detector, or one with a custom network that was not passed to "
                "RangeDetector.load; make one with `ftorch templates`"
            ) from error

    @classmethod
    def from_plain(cls, parts: dict[str, Any], **options: Any) -> Self:
        """The detector in the contents of a model file or of a checkpoint."""
        weights = (
            parts["weights"]
            if "state_dict" not in parts
            else {
                name.removeprefix("detector."): value
                for name, value in parts["state_dict"].items()
                if name.startswith("detector.")
            }
        )
        return cls(TemplateBank.from_plain(parts["bank"]), weights=weights, **options)

    def describe(self) -> dict[str, Any]:
        """A summary in plain values."""
        weights, shipped = self.state_dict(), load_shipped_weights(vehicles=self.bank.grounded)
        return {
            "kind": "model",
            "labels": list(self.names),
            "classes": list(self.bank.classes),
            "views": self.bank.views,
            "templates": len(self.bank),
            "extents": [[round(side, 4) for side in sides] for sides in self.bank.extents.tolist()],
            "pixel_sizes": [round(size, 5) for size in self.bank.pixel_sizes.tolist()],
            "symmetries": [len(self.bank.get_symmetries(label)) for label in range(len(self.names))],
            "trained": any(
                name not in weights or not weights[name].cpu().equal(value) for name, value in shipped.items()
            ),
            "paper_networks": self.networks is not None,
        }

    @torch.no_grad()
    def _detect(self, depth: Tensor, sensor: Sensors, mask: Tensor | None) -> Detections:
        if mask is not None and self.method == "paper":
            raise ValueError("method 'paper' takes no mask")
        detections = self._map_chunks(depth, sensor, mask, lambda images, _: self._detect_chunk(images))
        if not len(detections):
            chunks = (images for _, images in self.split_batch(depth, sensor))
            problems = (find_scale_mismatches(images.depth, images.sensor, self.bank.radii) for images in chunks)
            if problem := next((problem for chunk in problems for problem in chunk if problem), None):
                warnings.warn(problem, stacklevel=2)
        return detections

    def _detect_chunk(self, chunk: RangeImages) -> Detections:
        if self.method == "paper":
            images = self.preprocessor(chunk)
            matches = PaperMatcher(self.bank, None if self.exhaustive else self.networks)(images)
            return make_detections(
                matches[matches.scores >= self.get_min_score()], self.bank, images.sensor, images.size
            )
        if self.graph_runner.is_applicable(self, chunk):
            return self.make_detections(*self.graph_runner.search(self, chunk))
        images = self.preprocessor(chunk)
        poses = self.find_objects(images)
        return self.make_detections(images, poses[select_poses(poses, self.get_min_score())])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.graph_runner = GraphRunner()  # releases the CUDA graphs
        return super()._apply(fn, recurse)

    def _map_chunks(
        self,
        depth: Tensor,
        sensor: Sensors,
        mask: Tensor | None,
        detect_chunk: Callable[[RangeImages, int], Detections],
    ) -> Detections:
        """The detections of a batch, from a function of a chunk of it and of the index of that chunk's first image."""
        parts = []
        with disable_mixed_precision(self.bank.device):
            for start, images in self.split_batch(depth, sensor, mask):
                parts.append(detect_chunk(images, start).placed(start, len(depth)))
        return Detections.cat(parts) if parts else Detections.make_empty(len(depth), depth.device)

    def split_batch(
        self, depth: Tensor, sensor: Sensors, mask: Tensor | None = None
    ) -> Iterator[tuple[int, RangeImages]]:
        """Check the input, and yield each chunk of images that share a sensor, with the index of its first."""
        sensors = self.check_input(depth, sensor, mask)
        max_images, max_pixels, max_groups = _CPU_CHUNK_LIMITS if depth.is_cpu else _GPU_CHUNK_LIMITS
        chunk_size = max(
            1,
            min(
                max_images,
                max_pixels // max(1, depth.shape[2:].numel()),
                int(max_groups / (len(self.names) * max(1, self.effort))),
            ),
        )
        for run_sensor, run in groupby(range(len(depth) if depth.numel() else 0), sensors.__getitem__):
            indices = list(run)
            for start in indices[::chunk_size]:
                chunk = slice(start, min(start + chunk_size, indices[-1] + 1))
                yield start, RangeImages(depth[chunk], run_sensor, None if mask is None else mask[chunk])

    def _make_rows(self, poses: Tensor, labels: Tensor, batch: Tensor, batch_size: int) -> ScoredPoses:
        check_shape(poses, "poses", "N 4 4")
        for name, indices, count in (("labels", labels, len(self.names)), ("batch", batch, batch_size)):
            check_shape(indices, name, str(len(poses)))
            if indices.is_floating_point() or ((indices < 0) | (indices >= count)).any():
                raise ValueError(f"{name} must hold integers from 0 to {count - 1}")
        if not poses.isfinite().all():
            raise ValueError("poses must be finite")
        labels, batch = labels.to(self.bank.device, torch.long), batch.to(self.bank.device, torch.long)
        poses = to_object_poses(poses.to(self.bank.device), labels, self.bank)
        return ScoredPoses(
            batch=batch, batch_size=batch_size, labels=labels, poses=poses, scores=poses.new_zeros(len(poses))
        )

    def _check_options(self) -> None:
        check_choice(self.method, "method", METHODS)
        if not 0 < self.effort <= 100:
            raise ValueError(f"effort must be above 0 and at most 100, not {self.effort}")
        if self.min_score is not None and (math.isnan(self.min_score) or self.min_score > 1):
            raise ValueError(f"scores lie in [0, 1], so min_score cannot be {self.min_score}")

    def check_input(self, depth: Tensor, sensor: Sensors, mask: Tensor | None = None) -> Sequence[Sensor]:
        """Check the arguments of `forward`, and return each image's sensor."""
        self._check_options()
        check_images(depth, "depth", channels=1)
        if not depth.is_floating_point():
            raise TypeError(f"depth must be in meters, as floats, not {depth.dtype}; convert it and scale it")
        if depth.device != self.bank.device:
            raise ValueError(
                f"depth is on {depth.device}, but the detector is on {self.bank.device}; move one with .to()"
            )
        if mask is not None:
            check_shape(mask, "mask", " ".join(map(str, depth.shape)))
            if mask.dtype != torch.bool or mask.device != depth.device:
                raise TypeError(f"mask must be torch.bool on {depth.device}, not {mask.dtype} on {mask.device}")
        sensors = sensor if isinstance(sensor, Sequence) else [sensor] * len(depth)
        for value in sensors:
            if not isinstance(value, PinholeSensor | SphericalSensor):
                name = type(value).__name__
                raise TypeError(f"sensor must be an ftorch.PinholeSensor or SphericalSensor, not {name}")
        if len(sensors) != len(depth):
            raise ValueError(f"there are {len(sensors)} sensors for {len(depth)} images")
        return sensors


def _select_images(rows: ScoredPoses, start: int, count: int) -> tuple[ScoredPoses, Tensor]:
    """The rows of `count` images from `start`, as a batch of their own, and their indices in `rows`."""
    indices = ((rows.batch >= start) & (rows.batch < start + count)).nonzero()[:, 0]
    return replace(rows[indices], batch=rows.batch[indices] - start, batch_size=count), indices
