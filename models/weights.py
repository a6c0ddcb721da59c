"""Random weights that keep activations near 1, so that a fault in any layer shows in the outputs."""

from collections.abc import Iterator

import torch

from models.fill import Spread

SMALL = 0.1


def spread_of(owner: torch.nn.Module, name: str, parameter: torch.Tensor) -> Spread:
    if name.endswith("bias"):
        return Spread(0, SMALL)
    if parameter.dim() == 1:
        return Spread(1, SMALL)
    if isinstance(owner, torch.nn.Embedding):
        return Spread(0, 1)
    fan_in = parameter.numel() // len(parameter)
    return Spread(0, fan_in**-0.5)


def spreads(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, Spread]]:
    for path, parameter in model.named_parameters():
        owner, _, name = path.rpartition(".")
        yield path, parameter, spread_of(model.get_submodule(owner), name, parameter)


@torch.no_grad()
def randomize(model: torch.nn.Module, seed: int = 0) -> None:
    generator = torch.Generator().manual_seed(seed)
    for _, parameter, spread in spreads(model):
        parameter.normal_(spread.mean, spread.deviation, generator=generator)
