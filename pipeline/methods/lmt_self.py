"""A control for `lmt-transfer`: the same rows and loss, with the student as its own teacher."""

from logitbank.pipeline.methods.lmt_transfer import LmtTransfer


class LmtSelf(LmtTransfer):
    name = "lmt-self"
    transfer_source = "student"
