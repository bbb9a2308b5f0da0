"""`strata convert`. It prints the path of the file that it made."""

import os
from dataclasses import dataclass
from pathlib import Path

from strata.cli.inputs import check_free
from strata.model.hub.convert import convert
from strata.model.hub.hf_folder import folder_title
from strata.model.hub.locate import DEFAULT_MODEL, hub_name_of, locate_folder
from strata.options import one_of, option, switch

_TYPES = "F32", "F16", "BF16", "Q8_0", "Q4_0"


@dataclass(frozen=True, kw_only=True)
class Arguments:
    model: str = option(DEFAULT_MODEL, "", "MODEL", str, "a Hugging Face name or folder")
    out: Path | None = option(None, "-o --out", "FILE", Path, "the file to write (NAME-TYPE.gguf, in this folder)")
    force: bool = switch("--force", "replace FILE if it exists")
    type: str = option("Q8_0", "--type", "TYPE", one_of(_TYPES), f"of the matrices: {', '.join(_TYPES)}")


def main(arguments: Arguments) -> None:
    hub_name = hub_name_of(arguments.model)
    title = folder_title(Path(hub_name.repo if hub_name else os.path.expanduser(arguments.model)))
    out = arguments.out or Path(f"{title}-{arguments.type}.gguf")
    check_free(out, arguments.force)
    convert(locate_folder(arguments.model, out, arguments.type), out, arguments.type)
    print(out)
