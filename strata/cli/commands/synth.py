"""`strata synth`. It prints the path of the file that it made."""

from dataclasses import dataclass
from pathlib import Path

from strata.cli.inputs import check_free
from strata.model.files.gguf_writer import sparse_table_shards, write_gguf, write_with_sparse_table
from strata.model.synth.presets import PRESETS, synthetic_model
from strata.options import REQUIRED, option, switch


@dataclass(frozen=True, kw_only=True)
class Arguments:
    spec: str = option(REQUIRED, "", "NAME[,key=value...]", str, ", ".join(PRESETS))
    out: Path = option(REQUIRED, "-o --out", "FILE", Path, "the file to write")
    force: bool = switch("--force", "replace FILE if it exists")
    sparse_table: bool = switch("--sparse-table", "put the n-gram table in a second shard, as zeros that take no disk")


def main(arguments: Arguments) -> None:
    model = synthetic_model(arguments.spec)
    for out in sparse_table_shards(arguments.out) if arguments.sparse_table else [arguments.out]:
        check_free(out, arguments.force)
    if arguments.sparse_table:
        print(write_with_sparse_table(model, arguments.out))
    else:
        write_gguf(model, arguments.out)
        print(arguments.out)
