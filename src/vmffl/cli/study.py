"""The `vmffl study` command."""

from pathlib import Path
from typing import Annotated

import typer

from vmffl.cli.shared import Overrides, print_table


def study(
    config: Annotated[str, typer.Option(help="A YAML file, or a study such as studies/lfw-losses.")],
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option(help="The runs' folder; by default runs/<study's name>.")
    ] = None,
    table: Annotated[Path | None, typer.Option(help="Write the table here: .csv, .md or .tex.")] = None,
) -> None:
    """Train variants of a recipe over seeds, and compare them. Finished runs are skipped."""
    from vmffl.devices import reuse_freed_memory
    from vmffl.experiments.study import load_study, run_study
    from vmffl.experiments.study_table import study_table
    from vmffl.files import check_outputs
    from vmffl.tables import table_suffix, write_table

    if table:
        check_outputs({table_suffix(table): table}, [Path(config)])
    runs = load_study(config, output, overrides or [])
    reuse_freed_memory()
    run_study(runs)
    header, rows = study_table(runs)
    print_table(header, rows)
    print(
        "Figures are in %: mean ± sample deviation over the seeds, and [95% interval] from resampling people."
    )
    if table:
        write_table(table, header, rows)
