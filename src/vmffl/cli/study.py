"""The `vmffl study` command."""

from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.options import Table, print_table


def study(
    config: Annotated[
        str,
        typer.Option(
            metavar="FILE_OR_NAME",
            help="The study is a YAML file, or the name of a built-in study such as `studies/lfw-losses`.",
        ),
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=VALUE",
            help="Override a key of the training config in every run, as in `data.root=photos`.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Write the runs to this folder. The default is `runs/NAME`, where `NAME` is the study's "
            "file name without its extension.",
        ),
    ] = None,
    table: Table = None,
) -> None:
    """Train and compare variants of a config over several seeds.

    The command prints a table of each variant's validation metrics, and of its differences from the first
    variant. Finished runs are skipped, so you can run the same command again after an interruption.
    """
    from vmffl.devices.hardware import reuse_freed_memory
    from vmffl.files.tables import table_suffix, write_table
    from vmffl.files.writing import check_outputs
    from vmffl.study import load_study, run_study, study_table

    if table:
        check_outputs({table_suffix(table): table}, [Path(config)])
    runs = load_study(config, output, overrides or [])
    reuse_freed_memory()
    run_study(runs)
    header, rows = study_table(runs)
    print_table(header, rows)
    print(
        "Results are in %, as the mean ± the sample standard deviation over the seeds. "
        "Brackets hold a 95% confidence interval, from bootstrap samples of the identities."
    )
    if table:
        write_table(table, header, rows)
