"""A control for `lmt-transfer`: the same options and epochs, without the transfer rows."""

from logitbank.pipeline.methods.lmt_transfer import LmtTransfer


class NoTransfer(LmtTransfer):
    name = "no-transfer"
    transfer_source = None
