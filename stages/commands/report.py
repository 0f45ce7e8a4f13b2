def report() -> None:
    """Write the tables, metrics, plots and report.html into results/, and print the table."""
    from logitbank.pipeline.report.files import write_results
    from logitbank.pipeline.report.terminal import print_headline
    from logitbank.stages.project.gathering import gather_results
    from logitbank.stages.project.layout import RESULTS
    from logitbank.stages.project.project import Project

    found = gather_results(Project.open())
    write_results(found, RESULTS)
    print_headline(found)


def results() -> None:
    """Print the results table of a project that has run."""
    from logitbank.pipeline.report.terminal import print_headline
    from logitbank.stages.project.gathering import gather_results
    from logitbank.stages.project.project import Project

    print_headline(gather_results(Project.open()))
