from logitbank.stages.options import BankFolder


def cache_replies(bank: BankFolder = None) -> None:
    """In an `lvlm` project: ask each model every question, once."""
    from logitbank.stages.study import running
    from logitbank.stages.study.study import Study

    running.cache_replies(Study.open(bank))
