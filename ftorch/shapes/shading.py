"""The gradients that shading gives inside the outline of a view.

A Lambertian surface's brightness is its normal's dot product with the light, so its gradients are linear in the light
(Shashua, "On photometric issues in 3D visual recognition from a single 2D image", IJCV 1997).
"""

import torch
from torch import Tensor

_HALF_WEIGHT_CURVATURE = 3.0  # radians per size; a flatter surface's gradients drown in noise
_RIDGE = 0.5  # the squared norm of a light's gradient field at which its basis is attenuated by half


def compute_shading_bases(surface: Tensor) -> Tensor:
    """Compute the gradients that three lights give, mixed so that the three fields are orthonormal.

    Args:
        surface: `(V, S, 8)` as in `ShapeModel.surface`.

    Returns:
        `(V, 3, 2, S)` x and y gradients. The field of a light that barely shades the view is near 0.
    """
    derivatives = surface[..., 2:]
    derivatives = derivatives * (derivatives.square().sum(-1, keepdim=True) + _HALF_WEIGHT_CURVATURE**2).rsqrt()
    fields = derivatives.unflatten(-1, (2, 3)).permute(0, 3, 2, 1).flatten(2)
    cholesky_factor = torch.linalg.cholesky(fields @ fields.mT + _RIDGE * torch.eye(3, device=surface.device))
    return torch.linalg.solve_triangular(cholesky_factor, fields, upper=False).contiguous().unflatten(2, (2, -1))
