from logitbank.stages.options import BankFolder


def cache_replies(bank: BankFolder = None) -> None:
    """In an `lvlm` project: ask each model every question, once."""
    from logitbank.stages.lvlm import running
    from logitbank.stages.lvlm.project import Study

    running.cache_replies(Study.open(bank))
