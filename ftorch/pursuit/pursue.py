"""Matching pursuit, as a function and as a module."""

from collections.abc import Sequence
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ftorch.core.checks import check_choice, check_images
from ftorch.core.precision import disable_mixed_precision
from ftorch.ops.lp import Norm, get_compute_dtype, replace_inf_with_nan
from ftorch.pursuit.atoms import Pursuit
from ftorch.pursuit.config import PursuitConfig
from ftorch.pursuit.costs import CostFunction
from ftorch.pursuit.dictionary import Dictionary, TemplateImages, check_templates, convert_to_gray, stack_templates
from ftorch.pursuit.greedy import PursuitOptions, pursue_images

Mode = Literal["opaque", "additive"]
MODES = ("opaque", "additive")


def matching_pursuit(
    images: Tensor,
    templates: TemplateImages,
    *,
    masks: TemplateImages | None = None,
    p: float = 0.25,
    mode: Mode = "opaque",
    steps: int | None = None,
    norm: Norm = "patch",
    offset: bool = False,
    second_look: bool = True,
    exhaustive: bool = False,
    names: Sequence[str] | None = None,
    config: PursuitConfig | None = None,
) -> Pursuit:
    """Decompose each image into a few shifted templates, each with its own gain, even where they are occluded.

    Each step selects a template and a position by the robust cost of `ftorch.ops.lp_fit`, and removes that match from
    the image. Templates lie entirely inside the image, at integer positions.

    The method is the L^p matching pursuit in section 3.3 of Geiger, Hummel, Baldwin, Liu and Parida, "The feature
    transform for ATR image decomposition", with a significance test as the stopping rule.

    Args:
        images: `(B, 1, H, W)`, or `(B, 3, H, W)` to be converted to gray. NaN pixels are excluded.
        templates: `(T, h, w)`, or a sequence of `(h, w)` tensors of any sizes; either may have channels too.
            Zero is black and NaN is transparent.
        masks: The templates' opaque pixels, in the same layout: True, or an alpha of 0.5 or more.
        p: The exponent, in (0, 1]: a lower one tolerates more occlusion. Or 2, to match by correlation.
        mode: With `"opaque"`, templates occlude each other, and a match's inliers are excluded from later steps. With
            `"additive"`, templates add up, and a match is subtracted.
        steps: Take this many atoms from each image, or as many as match at all. By default, continue while the best
            match is significant.
        norm: `"patch"` or `"paper"`. Here the paper's cost is per pixel.
        offset: Fit a brightness offset as well as a gain. For p <= 1 the fit is then approximate.
        second_look: Rerank the candidates: prefer a significant match to an insignificant one that costs less. This
            applies to the patch norm with p <= 1.
        exhaustive: Find the exactly lowest cost over all positions in each step, which is far slower. By default only
            the candidates that a robust correlation proposes are fitted. The paper's norm and p = 2 are always exact.
        names: The templates' names in error messages.
        config: The tuned values.

    Returns:
        The atoms in order, with `reconstruct()` and the residual. They have no gradient: see `lp_loss`.

    >>> generator = torch.Generator().manual_seed(0)
    >>> templates, image = torch.rand(3, 10, 10, generator=generator), torch.rand(1, 1, 32, 32, generator=generator)
    >>> image[..., 5:15, 20:26] = 0.5 * templates[2, :, :6]  # 40% of it is occluded
    >>> atoms = matching_pursuit(image, templates).atoms
    >>> atoms.templates, atoms.xy, atoms.gains
    (tensor([2]), tensor([[20,  5]]), tensor([0.5000]))
    """
    pursuit = MatchingPursuit(
        templates,
        masks=masks,
        p=p,
        mode=mode,
        steps=steps,
        norm=norm,
        offset=offset,
        second_look=second_look,
        exhaustive=exhaustive,
        names=names,
        config=config,
    )
    return pursuit(images)


class MatchingPursuit(nn.Module):
    """`matching_pursuit` with its templates and options kept in a module.

    Attributes:
        templates: `(T, h, w)`, padded to the largest size. It is a parameter if it was given as one.
        masks: `(T, h, w)` the opaque pixels.
        sizes: `(T, 2)` each template's own height and width.
    """

    templates: Tensor
    masks: Tensor
    sizes: Tensor

    def __init__(
        self,
        templates: TemplateImages,
        *,
        masks: TemplateImages | None = None,
        p: float = 0.25,
        mode: Mode = "opaque",
        steps: int | None = None,
        norm: Norm = "patch",
        offset: bool = False,
        second_look: bool = True,
        exhaustive: bool = False,
        names: Sequence[str] | None = None,
        config: PursuitConfig | None = None,
    ) -> None:
        super().__init__()
        self.p, self.mode, self.steps, self.norm, self.offset = p, mode, steps, norm, offset
        self.second_look, self.exhaustive, self.config = second_look, exhaustive, config or PursuitConfig()
        self.names = None if names is None else list(names)
        self._get_options(speculative=False)  # validates them
        values, opaque, sizes = stack_templates(templates, masks)
        check_templates(values, opaque, names=self.names)
        if isinstance(templates, nn.Parameter) and templates.ndim == 3:
            self.templates = templates
        else:
            self.register_buffer("templates", values.detach())
        self.register_buffer("masks", opaque)
        self.register_buffer("sizes", sizes)

    def forward(self, images: Tensor) -> Pursuit:
        """Decompose `(B, 1, H, W)` or `(B, 3, H, W)` images."""
        return _run_pursuit(self, images)

    def extra_repr(self) -> str:
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in ("p", "mode", "steps", "norm", "offset"))
        return f"{len(self.templates)} templates, {options}"

    def _get_options(self, *, speculative: bool) -> PursuitOptions:
        check_choice(self.mode, "mode", MODES)
        if self.steps is not None and not (isinstance(self.steps, int) and self.steps >= 0):
            raise ValueError(f"steps must be an integer, 0 or more, not {self.steps}")
        cost = CostFunction(
            p=self.p,
            norm=self.norm,
            offset=self.offset,
            additive=self.mode == "additive",
            min_visible_fraction=self.config.min_visible_fraction,
            speculative=speculative,
        )
        rerank = self.second_look and cost.supports_candidates
        return PursuitOptions(
            cost=cost, steps=self.steps, rerank=rerank, exhaustive=self.exhaustive, config=self.config
        )


# Outside the modules, so that copying, pickling and `state_dict` do not see it.
_DICTIONARY_CACHE: WeakKeyDictionary[MatchingPursuit, tuple[object, Tensor, Dictionary]] = WeakKeyDictionary()


@torch.compiler.disable  # the number of steps depends on the data
@torch.no_grad()
def _run_pursuit(module: MatchingPursuit, images: Tensor) -> Pursuit:
    check_images(images)
    options = module._get_options(speculative=images.is_cuda)
    gray = convert_to_gray(images.to(get_compute_dtype(images, module.templates)), "images")[:, None]
    with disable_mixed_precision(gray.device):
        dictionary = _get_dictionary(module, gray)
        dictionary.check_sizes(gray.shape[2:], names=module.names)
        atoms = pursue_images(replace_inf_with_nan(gray[:, 0]), dictionary, options)
    return Pursuit(atoms=atoms, residual=gray - atoms.render(gray.shape[2], gray.shape[3]))


def _get_dictionary(module: MatchingPursuit, images: Tensor) -> Dictionary:
    """The module's templates on the device and in the dtype of `images`, encoded again only if they have changed."""
    templates = module.templates.to(images)
    masks, sizes = module.masks.to(images.device), module.sizes.to(images.device)
    settings = images.device, images.dtype, templates.shape, module.config
    contents = torch.cat([templates.where(masks, torch.inf).flatten(), sizes.flatten()])
    cached = _DICTIONARY_CACHE.get(module)
    if cached is None or cached[0] != settings or not torch.equal(cached[1], contents):
        check_templates(templates, masks, names=module.names)
        dictionary = Dictionary.from_stack(templates, masks, sizes, module.config.contrast_encoding)
        cached = _DICTIONARY_CACHE[module] = settings, contents, dictionary
    return cached[2]
