"""The largest inputs that ftorch takes. Anything larger is refused before memory is allocated for it."""

# An input at its limit takes under 6 GB.
LIMITS = {
    "pixels": 25_000_000,
    "points": 25_000_000,
    "faces": 10_000_000,
    "templates": 500_000,
}


def check_limit(count: int, quantity: str, source: object) -> None:
    """Raise if `count` exceeds `LIMITS[quantity]`. The error names `source`, which is a file or an argument."""
    if count > LIMITS[quantity]:
        raise ValueError(f"{source}: {count:,} {quantity} is more than the limit of {LIMITS[quantity]:,}")
