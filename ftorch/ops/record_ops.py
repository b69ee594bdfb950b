"""Registration of ops whose arguments and results are records: dataclasses and named tuples of tensors and numbers."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from functools import partial, wraps
from typing import Any, get_type_hints

from torch import Tensor

from ftorch.geometry.sensors import Sensor, SphericalSensor, decode_sensor, encode_sensor
from ftorch.ops.registry import register_op

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    Sensor: "float[]",
    SphericalSensor: "float[]",
}


@dataclass(frozen=True)
class _Structure:
    """An annotated type: a leaf with its type in an op's schema, or a record with the structures of its fields."""

    annotation: Any
    schema_type: str | None
    fields: tuple[tuple[str, "_Structure"], ...]


def register_record_op[**P, R](allocate: Callable[..., R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make the decorated function the op `ftorch::<its name>`, as `register_op` does for one of plain tensors.

    The annotations give the fields that the op receives. `allocate` takes the same arguments, and returns an
    uninitialized result.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        name, annotations = function.__name__, get_type_hints(function)
        result = _parse_annotation(annotations["return"])
        names = tuple(inspect.signature(function).parameters)
        arguments = _Structure(dict, None, tuple((key, _parse_annotation(annotations[key])) for key in names))
        schema = ", ".join(f"{schema_type} {path}" for path, schema_type in _list_leaves(arguments, ""))

        def call_with_leaves(implementation: Callable[..., R], *leaves: Any) -> list[Tensor]:
            outputs = _flatten(result, implementation(*_unflatten(arguments, iter(leaves)).values()))
            return [output.contiguous() for output in outputs]

        implementation, fake = partial(call_with_leaves, function), partial(call_with_leaves, allocate)
        op = register_op(name, implementation, fake, schema=f"({schema}) -> Tensor[]")

        @wraps(function)
        def call_op(*args: P.args, **kwargs: P.kwargs) -> R:
            values = dict(zip(names[: len(args)], args, strict=True)) | kwargs
            leaves = [leaf for key, structure in arguments.fields for leaf in _flatten(structure, values[key])]
            return _unflatten(result, iter(op(*leaves)))

        return call_op

    return register


def _parse_annotation(annotation: Any) -> _Structure:
    if annotation in _SCHEMA_TYPES:
        return _Structure(annotation, _SCHEMA_TYPES[annotation], ())
    if not is_dataclass(annotation) and not hasattr(annotation, "_fields"):
        raise TypeError(f"an op cannot take or return {annotation}")
    fields = tuple((name, _parse_annotation(field)) for name, field in get_type_hints(annotation).items())
    return _Structure(annotation, None, fields)


def _list_leaves(structure: _Structure, path: str) -> list[tuple[str, str]]:
    """Each leaf's name and schema type."""
    if structure.schema_type:
        return [(path.removeprefix("_"), structure.schema_type)]
    return [leaf for name, field in structure.fields for leaf in _list_leaves(field, f"{path}_{name}")]


def _flatten(structure: _Structure, value: Any) -> list[Any]:
    if structure.schema_type:
        return [encode_sensor(value) if structure.schema_type == "float[]" else value]
    return [leaf for name, field in structure.fields for leaf in _flatten(field, getattr(value, name))]


def _unflatten(structure: _Structure, leaves: Iterator[Any]) -> Any:
    if structure.schema_type:
        return decode_sensor(next(leaves)) if structure.schema_type == "float[]" else next(leaves)
    return structure.annotation(**{name: _unflatten(field, leaves) for name, field in structure.fields})
