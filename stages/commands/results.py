from logitbank.cache.errors import LogitbankError


def results() -> None:
    """Print the results table of a project that has run."""
    from logitbank.stages.kinds import open_project
    from logitbank.stages.project.common_stages import Reporting
    from logitbank.stages.project.dvc_cache import unfinished_stages

    project = open_project()
    if behind := unfinished_stages():
        raise LogitbankError(
            f"The stage {behind[0]} is not up to date, so the table could mix old and new results. "
            "Run `dvc repro`. The last finished run's tables are in results/."
        )
    reporting = Reporting.of(project)
    reporting.require_one_experiment()
    reporting.show()
