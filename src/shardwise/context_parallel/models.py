"""Finding the parts of a model that can be split. A library is imported only if the model comes from it."""

from collections.abc import Iterator

from torch import nn

from shardwise.context_parallel.split_model import CannotSplitError, SplitModel
from shardwise.weights.wrappers import is_diffusers_model, is_transformers_model


def split_models(model: nn.Module) -> list[SplitModel]:
    """At least one. Other parts, such as a vision tower or an encoder beside it, run whole on every rank."""
    found, refusals = [], []
    candidates = list(_outermost("", model))
    # Beside a diffusion model, a transformers model only encodes a short prompt.
    for name, root in [each for each in candidates if is_diffusers_model(each[1])] or candidates:
        try:
            found.append(_split(name, root))
        except CannotSplitError as refusal:
            refusals.append(refusal)
    if not found:
        unknown = f"{type(model).__name__} is no model of transformers' or diffusers', and has none within it"
        raise refusals[0] if refusals else CannotSplitError(unknown)
    return found


def why_unsplittable(model: nn.Module) -> str | None:
    """What can be told before it has run."""
    try:
        split_models(model)
    except CannotSplitError as refusal:
        return refusal.cause
    return None


def _outermost(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if is_transformers_model(module) or is_diffusers_model(module):
        yield name, module
    else:
        for key, child in module.named_children():
            yield from _outermost(f"{name}.{key}".lstrip("."), child)


def _split(name: str, root: nn.Module) -> SplitModel:
    if is_diffusers_model(root):
        from shardwise.context_parallel.diffusers_model import DiffusersModel

        return DiffusersModel(name, root)
    from shardwise.context_parallel.transformers_model import TransformersModel

    return TransformersModel(name, root)
