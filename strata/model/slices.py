"""A slice: the settings of a model and the tensors of some of its layers, which is all that a worker reads."""

from dataclasses import replace

from strata.model.files.fingerprint import layer_settings
from strata.model.files.preview import without_weights
from strata.model.files.tensor import SLICE_KEYS, ModelFile
from strata.model.hub.locate import pending_name
from strata.model.layer_cache import LayerCache
from strata.model.model import Model, open_model


def open_for_layers(name: str) -> Model:
    """A model whose layers will be read through `with_layers`. One on the hub stays there, and this is its preview."""
    if pending_name(name):
        from strata.model.hub.layers import open_on_hub

        if file := open_on_hub(name):
            return Model(replace(without_weights(file), source=name))
    return open_model(name, whole=False)


def with_layers(model: Model, begin: int, end: int, cache: LayerCache) -> Model:
    """A model that has the weights of layers [begin, end). For a preview, those that `cache` lacks are fetched."""
    if not model.file.is_preview:
        return model
    from strata.model.hub.layers import fetch_layers, open_on_hub

    part, on_hub = slice_of(model, begin, end), open_on_hub(model.file.source)
    if on_hub is None:
        return open_model(model.file.source)
    wanted = [[on_hub.tensors[tensor.name] for tensor in model.layer_tensors(index)] for index in range(begin, end)]
    tensors, files = fetch_layers(wanted, cache)
    return Model(replace(part, tensors=tensors, open_files=tuple(files)))


def slice_of(model: Model, begin: int, end: int) -> ModelFile:
    """Layers [begin, end), under their own numbers. No weight is read."""
    model.check_layers(begin, end)
    architecture = model.geometry.architecture
    metadata = {
        "general.architecture": architecture,
        "general.name": model.name,
        **dict(layer_settings(model.file)),
        **dict(zip(SLICE_KEYS, (begin, end), strict=True)),
    }
    tensors = {tensor.name: tensor for index in range(begin, end) for tensor in model.layer_tensors(index)}
    return ModelFile(model.file.source, metadata, tensors, slice=(begin, end))
