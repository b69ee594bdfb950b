"""Transfer of a detector's trained weights to a bank with more meshes."""

import copy

import torch

from ftorch.matching.detector import RangeDetector
from ftorch.matching.proposals.indexer import IndexerFactory
from ftorch.matching.templates.bank import TemplateBank


def transfer_weights(
    source: RangeDetector, bank: TemplateBank, indexer_network: IndexerFactory | None = None
) -> RangeDetector:
    """A detector for `bank`, which holds the objects of `source` and perhaps more.

    Those objects keep their indexers, the new ones start from the SVD, and all share the verifier of `source`.
    `indexer_network` is the one that `source` was built with.
    """
    check_contains(bank, source.bank)
    if bank.names == source.names:
        return source
    new_labels = [bank.names.index(name) for name in source.names]
    # Equal pixel sizes form a group, so keep the new objects' sizes distinct from the old ones'.
    sizes = bank.pixel_sizes.cpu() * 1.001
    sizes[new_labels] = source.bank.pixel_sizes.cpu()
    plain = bank.to_plain()
    plain["tensors"]["pixel_sizes"] = sizes
    # The indexers' shapes follow from these views, which a bank that was rendered again may not reproduce exactly.
    for name in ("reliefs", "clearances", "points"):
        plain["tensors"][name] = plain["tensors"][name].clone()
        plain["tensors"][name][new_labels] = getattr(source.bank, name).cpu()
    target = RangeDetector(TemplateBank.from_plain(plain), config=source.config, indexer_network=indexer_network)
    target.refiner.scorer, target.verifier.network, target.verifier.calibration = copy.deepcopy(
        (source.refiner.scorer, source.verifier.network, source.verifier.calibration)
    )
    for source_filters, source_indexer in source.proposer.templates.iterate_groups():
        labels = [new_labels[label] for label in source_filters.labels.tolist()]
        filters, indexer = next(
            group for group in target.proposer.templates.iterate_groups() if labels[0] in group[0].labels
        )
        order = [labels.index(label) for label in filters.labels.tolist()]
        weights = source_indexer.state_dict()
        if order != sorted(order):
            if indexer_network:
                raise ValueError(f"with a custom indexer_network, the meshes must keep the order {source.names}")
            weights = {name: value if "encoder" in name else value[order] for name, value in weights.items()}
        indexer.load_state_dict(weights)
    return target


def check_contains(bank: TemplateBank, source: TemplateBank) -> None:
    """Require `bank` to hold, in the same views, every object that a checkpoint or model was trained with."""
    problem = "the checkpoint or model does not fit this bank"
    if bank.views != source.views or bank.views_per_label != source.views_per_label:
        raise ValueError(f"{problem}: it has {source.views} views, and the bank {bank.views} views")
    for name, points in zip(source.names, source.points.cpu(), strict=True):
        if name not in bank.names:
            raise ValueError(f"{problem}: it has {name}, which is not among {', '.join(bank.names)}")
        if not torch.allclose(bank.points[bank.names.index(name)].cpu(), points, atol=1e-3 * float(points.abs().max())):
            raise ValueError(f"{problem}: {name} has another shape, size or up axis there")
