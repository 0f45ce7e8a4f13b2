"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from logitbank.pipeline import defaults

TaskFolder = Annotated[Path | None, Argument(help="A folder with a qa.csv.", show_default=False)]
Step = Annotated[int, Option(min=1, help="The step of the project in this folder, from 1.")]
StepInstead = Annotated[
    int | None, Option(min=1, help="In a project: run this step's stage, as params.yaml sets it.")
]
SplitName = Annotated[Literal[defaults.Split, "all"], Option(help="Which rows.")]
BankFolder = Annotated[
    Path | None, Option(help="The bank.", show_default="$LOGITBANK_BANK, or .logitbank")
]
WorkerCount = Annotated[
    int | None, Option(min=1, help="Start this many Dask workers, at most one for each GPU.")
]
Scheduler = Annotated[str | None, Option(help="Use the Dask cluster at this address.")]
StudentCode = Annotated[
    list[Path] | None,
    Option(
        help="The file of a student or an encoder of your own. It is run. Repeat it for both.",
        exists=True,
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print one line of JSON.")]
TaskOrStage = Annotated[
    Path | None, Argument(help="A folder with a qa.csv. With none, this runs a project's stage.")
]
Prompt = Annotated[
    str | None,
    Option(
        help="It holds {question}, or for CLIP and its kin, {answer}.",
        show_default="the one that suits the model",
    ),
]
Teacher = Annotated[
    str | None, Option(help="A hub name, a model's or adapter's folder, or a .py file.")
]
Labels = Annotated[
    Path | None,
    Option(help="A file with one answer a line.", show_default="the training rows' answers"),
]
Precision = Annotated[defaults.Precision, Option(help="Only float32 is exact.")]
ImageTokens = Annotated[
    int | None,
    Option(min=defaults.FEWEST_IMAGE_TOKENS, help="For Qwen-VL: the most tokens for an image."),
]
Top = Annotated[
    int | None, Option(min=1, metavar="K", help="Score only each row's K best answers, with a VLM.")
]
Candidates = Annotated[
    defaults.CandidateChoice,
    Option(help="question: score only the answers that training rows give to a row's question."),
]
Seed = Annotated[int, Option(min=0)]
Epochs = Annotated[int | None, Option(min=1, show_default=False)]
SettingList = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="A setting, as params.yaml names it. Repeat it."),
]
ConversationFiles = Annotated[
    list[Path] | None, Option(help="A Qwen-VL or LLaVA JSON file. Repeat it.", dir_okay=False)
]
ImageFolder = Annotated[
    Path | None, Option(help="What image paths are relative to.", show_default="the file's folder")
]
Endpoint = Annotated[
    str | None,
    Option(help="An OpenAI-compatible URL. It is sent the text, and $LOGITBANK_API_KEY."),
]
Yes = Annotated[bool, Option("--yes", help="Go ahead without asking.")]
Fitted = Annotated[
    bool,
    Option("--fitted", help="Fit heads on the model's states, with the task's training rows."),
]
Abstain = Annotated[
    bool, Option(help="Give no answer to an image or question unlike those that were learnt.")
]
