"""The architectures that Strata runs, by their names in GGUF."""

from strata.errors import StrataError
from strata.model.file import ModelFile
from strata.model.llama import Llama

Model = Llama

_ARCHITECTURES = {"llama": Llama}


def model_of(file: ModelFile) -> Model:
    """The file's model, once its metadata and its table of tensors have been checked against each other."""
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in _ARCHITECTURES:
        raise StrataError(
            f"{file.source} has the architecture {name!r:.60}, which Strata does not run. "
            f"Use a model of one of these: {', '.join(_ARCHITECTURES)}."
        )
    return _ARCHITECTURES[name](file)
