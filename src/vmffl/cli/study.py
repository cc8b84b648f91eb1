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
) -> None:
    """Train variants of a recipe over seeds, and compare them. Finished runs are skipped."""
    from vmffl.devices import reuse_freed_memory
    from vmffl.experiments.study import load_study, run_study, study_table

    trials = load_study(config, output, overrides or [])
    reuse_freed_memory()
    run_study(trials)
    print_table(*study_table(trials))
    print("Figures are in %, as mean ± sample deviation over the seeds.")
