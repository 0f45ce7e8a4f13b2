from logitbank.stages.options import BankFolder


def report(bank: BankFolder = None) -> None:
    """Write the tables, metrics, plots and report.html into results/, and print the table."""
    from logitbank.pipeline.report.files import write_results
    from logitbank.pipeline.report.terminal import print_headline
    from logitbank.stages.continual.gathering import gather_results
    from logitbank.stages.continual.project import Project
    from logitbank.stages.project.layout import RESULTS
    from logitbank.stages.project.params import is_study

    if is_study():
        from logitbank.stages.lvlm.project import LvlmProject
        from logitbank.stages.lvlm.reporting import print_tables, write_report

        write_report(LvlmProject.open(bank))
        return print_tables()
    found = gather_results(Project.open())
    write_results(found, RESULTS)
    print_headline(found)


def results() -> None:
    """Print the results table of a project that has run."""
    from logitbank.cache.errors import LogitbankError
    from logitbank.pipeline.report.terminal import print_headline
    from logitbank.stages.continual.gathering import gather_results
    from logitbank.stages.continual.project import Project
    from logitbank.stages.project.dvc_cache import unfinished_stages
    from logitbank.stages.project.params import is_study

    if behind := unfinished_stages():
        raise LogitbankError(
            f"The stage {behind[0]} is not up to date, so the table could mix old and new results. "
            "Run `dvc repro`. The last finished run's tables are in results/."
        )
    if is_study():
        from logitbank.stages.lvlm.reporting import print_tables

        return print_tables()
    print_headline(gather_results(Project.open()))
