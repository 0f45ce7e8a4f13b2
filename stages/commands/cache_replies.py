from logitbank.stages.options import BankFolder


def cache_replies(bank: BankFolder = None) -> None:
    """In an `lvlm` project: ask each model every question, once."""
    from logitbank.stages.lvlm import running
    from logitbank.stages.lvlm.project import LvlmProject

    running.cache_replies(LvlmProject.open(bank))
