"""Image access inside kernels."""

import triton
import triton.language as tl


@triton.jit
def load_pixels(image: tl.tensor, y: tl.tensor, x: tl.tensor, height: int, width: int) -> tl.tensor:
    """The pixels of a contiguous image, and NaN outside it."""
    return tl.load(image + y * width + x, (y >= 0) & (y < height) & (x >= 0) & (x < width), float("nan"))


@triton.jit
def locate_pixels(pixel_count: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """The image and the flat pixel indices of a program, in a grid with `cdiv(pixel_count, BLOCK)` for each image."""
    block_count = tl.cdiv(pixel_count, BLOCK)
    return (tl.program_id(0) // block_count).to(tl.int64), tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)
