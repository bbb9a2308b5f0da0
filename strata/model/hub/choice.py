"""What a hub name stands for: the files to download, and a preview of the model that they hold."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from strata.errors import StrataError
from strata.folders import CACHE_REMEDY, cache_folder
from strata.model.files.preview import without_weights
from strata.model.files.tensor import DiskNeed, ModelFile
from strata.model.hub.convert import preview_conversion
from strata.model.hub.download import download, download_need
from strata.model.hub.hf_folder import SETTINGS_FILES, weight_file_names
from strata.model.hub.llama_config import read_llama_config
from strata.model.hub.names import COMPANIONS, Companion, HubName, choose_companion, choose_gguf, has_safetensors
from strata.model.hub.remote import open_remote
from strata.model.hub.revision import Revision, find_revision
from strata.model.hub.room import OUT_REMEDY


@dataclass(frozen=True)
class Choice:
    """`names` are GGUF shards in order, or the files of a folder that `is_converted`. `companions` are hub names."""

    revision: Revision
    names: list[str]
    is_converted: bool = False
    companions: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        """The first shard or the folder, once it has been downloaded."""
        return self.revision.path("" if self.is_converted else self.names[0])

    @property
    def is_downloaded(self) -> bool:
        return all(os.path.exists(self.revision.path(name)) for name in self.names)

    def preview(self) -> ModelFile:
        need = download_need(self.revision, self.names)
        if self.is_converted:
            file = preview_conversion(self.path)
            return replace(file, source=self.revision.repo, disk_needs=(need, _conversion_need(file)))
        paths = {name: self.revision.path(name) for name in self.names}
        file = open_remote([path if os.path.exists(path) else self.revision.file(name) for name, path in paths.items()])
        source = f"{self.revision.repo}/{self.names[0]}"
        return replace(without_weights(file), source=source, companions=self.companions, disk_needs=(need,))

    def download(self, out: Path | None = None, type_name: str = "Q8_0") -> list[Path]:
        """A folder's weights are fetched only if they can then be converted, to `out` or else into the cache."""
        if self.is_downloaded or not self.is_converted:
            return download(self.revision, self.names)
        return download(self.revision, self.names, _conversion_need(preview_conversion(self.path, type_name), out))


def choose(name: HubName, kind: Companion | None = None, *, weights_only: bool = False) -> Choice:
    """The model that `name` means, or its companion of that `kind`. With `weights_only`, GGUF files are refused.

    Of a folder of safetensors, this downloads the settings.
    """
    revision = find_revision(name.repo)
    if kind is None and name.tag is None and name.file is None and has_safetensors(revision.names):
        return _choose_folder(revision)
    if weights_only:
        raise StrataError(
            f"conversion takes OWNER/REPO of a repository with safetensors; {name.repo} as named is not one"
        )
    if kind is not None:
        file = name.file or choose_companion(kind, revision.names, tag=name.tag)
        if file is None:
            raise StrataError(
                f"{name.repo} has no {kind.title}{f' of type {name.tag}' if name.tag else ''}; "
                "name its file in full, as OWNER/REPO/FILE.gguf"
            )
        return Choice(revision, choose_gguf(name.repo, revision.names, file=file))
    shards = choose_gguf(name.repo, revision.names, name.tag, name.file)
    files = (choose_companion(each, revision.names, model=shards[0]) for each in COMPANIONS)
    return Choice(revision, shards, companions=tuple(f"{name.repo}/{file}" for file in files if file))


def _conversion_need(preview: ModelFile, out: Path | None = None) -> DiskNeed:
    folder, remedy = (out.parent, OUT_REMEDY) if out else (cache_folder("models"), CACHE_REMEDY)
    return DiskNeed(folder, sum(tensor.num_bytes for tensor in preview.tensors.values()), remedy)


def _choose_folder(revision: Revision) -> Choice:
    if "config.json" not in revision.names:
        raise StrataError(f"{revision.repo} has no config.json, so it cannot be converted; use a GGUF file of it")
    folder = download(revision, ["config.json"])[0].parent
    read_llama_config(folder)
    settings = [name for name in SETTINGS_FILES if name in revision.names]
    download(revision, settings)
    return Choice(revision, settings + weight_file_names(folder), is_converted=True)
