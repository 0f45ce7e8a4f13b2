"""The stage `write-conversations`. Its replies stay in the bank, where `gc` frees none."""

import logging

from logitbank.cache.files import keep_only, write_bytes
from logitbank.pipeline.lvlm.conversations.files import as_json
from logitbank.pipeline.lvlm.conversations.writer import write_about
from logitbank.stages.lvlm.project import BANKED, CONVERSATIONS, LvlmStage

log = logging.getLogger(__name__)


class WriteConversations(LvlmStage):
    command, computes = "write-conversations", ("conversations",)
    params = ("writer",)
    writes = CONVERSATIONS

    def stamped(self) -> object:
        writer = self.project.client(self.project.params.writer)
        return writer.recipe if writer else None

    def run(self) -> None:
        project, settings = self.project, self.project.params.writer
        writer = project.client(settings, settings.send_images)
        files = [project.written_file(n + 1) for n in range(len(project.tasks))]
        with project.bank.replies.exported_to(CONVERSATIONS / BANKED):
            for file, (name, task) in zip(files, project.tasks.items(), strict=True):
                rows = [row for row in task.rows if row.split != "val"]
                conversations = (
                    write_about(rows, settings.kinds, writer, project.bank) if writer else []
                )
                write_bytes(file, as_json(conversations, "qwen-vl", task.folder))
                log.info("%s: %d model-labelled conversations", name, len(conversations))
        keep_only(CONVERSATIONS, [*files, CONVERSATIONS / BANKED])
