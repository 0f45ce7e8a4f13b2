from typing import Annotated

from typer import Option

from logitbank.cache.errors import LogitbankError
from logitbank.stages import options


def average_orders(
    orders: Annotated[
        int | None, Option(min=2, help="How many.", show_default="as many as there are tasks")
    ] = None,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
) -> None:
    """Run the study in several orders of its tasks, and write their average into results/orders."""
    from logitbank.cache.files import publishing, write_json
    from logitbank.pipeline.report.orders import orders_report
    from logitbank.pipeline.report.terminal import print_table
    from logitbank.stages.commands.stages import given_workers
    from logitbank.stages.continual.orders import results_in_orders
    from logitbank.stages.continual.report import ORDERS, ORDERS_STAMP, orders_stamp
    from logitbank.stages.kinds import open_continual
    from logitbank.stages.project.common_stages import begin_outside_dvc

    project = open_continual(bank, given_workers(workers, scheduler))
    survey = begin_outside_dvc(project)
    survey.require_sound_tasks()
    if not any("test" in report["splits"] for report in survey.findings()):
        raise LogitbankError("No task has test rows, so there is nothing to average.")
    report = orders_report(results_in_orders(project, orders or max(2, len(project.params.tasks))))
    with publishing(ORDERS) as draft:
        draft.mkdir()
        report.write(draft)
        write_json(draft / ORDERS_STAMP.name, orders_stamp(project))
    print_table(report.tables["final"])
    print(f"Wrote {ORDERS / 'report.html'}.")
