"""The stage `write-conversations`. Its replies stay in the bank, where `gc` frees none."""

import logging
from pathlib import Path

from logitbank.cache.files import keep_only, write_bytes
from logitbank.pipeline.lvlm.conversations.files import as_json
from logitbank.pipeline.lvlm.conversations.writing import write_about
from logitbank.stages.lvlm.project import BANKED, CONVERSATIONS, LvlmStage
from logitbank.stages.project.stage import PERSIST

log = logging.getLogger(__name__)


class WriteConversations(LvlmStage):
    command, computes, marks = "write-conversations", ("conversations",), PERSIST

    def params(self) -> list[str]:
        return ["writer"]

    def outs(self) -> list[Path]:
        return [CONVERSATIONS]

    def stamped(self) -> object:
        writer = self.project.client(self.project.params.writer)
        return [self.project.content, writer and writer.recipe]

    def run(self) -> None:
        project, settings = self.project, self.project.params.writer
        writer = project.client(settings, settings.send_images)
        files = [project.written_file(n + 1) for n in range(len(project.tasks))]
        with project.bank.replies.exported_to(CONVERSATIONS / BANKED):
            for file, (name, task) in zip(files, project.tasks.items(), strict=True):
                rows = [row for row in task.rows if row.split != "val"]
                talks = write_about(rows, settings.kinds, writer, project.bank) if writer else []
                write_bytes(file, as_json(talks, "qwen-vl", task.folder))
                log.info("%s: %d model-labelled conversations", name, len(talks))
        keep_only(CONVERSATIONS, [*files, CONVERSATIONS / BANKED])
