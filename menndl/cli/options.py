"""The arguments and flags that commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from menndl import settings

Data = Annotated[
    Path,
    Argument(
        metavar="DATA", help="Class folders, a table of files and labels, an archive, an array file, or `digits`."
    ),
]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
Runs = Annotated[list[Path], Argument(metavar="RUN...", help="One or more runs on the same data.")]
Out = Annotated[Path, Option(metavar="RUN", help="The run's folder. Use it again to resume or extend.")]
Time = Annotated[str | None, Option(help="Wall time, in total across restarts: 90s, 10m, 1h30m or 02:00:00.")]
Networks = Annotated[int | None, Option(help="Networks to train, in total across restarts. 12 if no budget is given.")]
Workers = Annotated[
    int | None, Option(help="Trainers for each rank. By default one to a GPU, or one to a core up to 8.")
]
Seed = Annotated[int | None, Option(help="By default a random one, which is printed and stored.")]
Protocol = Annotated[settings.Protocol | None, Option(help="`fast` by default; `paper` follows the MENNDL slides.")]
Augment = Annotated[settings.Augment | None, Option(help="`auto` by default: shifts and flips where they help.")]
Pretrained = Annotated[
    str | None, Option(metavar="auto|none|NAME|FOLDER", help="Pretrained networks to start from. `auto` by default.")
]
Metric = Annotated[
    str | None,
    Option(
        help="What to rank networks by. Classes: accuracy (the default), balanced_accuracy, auc or log_loss. "
        "Numbers: rmse, mae or r2. Several labels: auc, average_precision or log_loss."
    ),
]
Task = Annotated[
    str,
    Option(metavar="auto|classification|regression|multilabel", help="Predict a class, numbers, or several labels."),
]
Dims = Annotated[
    int | None, Option(metavar="1|2|3", help="Signals, images or volumes, where the shape leaves it open.")
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="Settings, and the limits of the search space.")]
Size = Annotated[
    str | None, Option(help="Resize images to 64, to 48x64 (height by width) or to 32x48x64. By default chosen.")
]
SkipBad = Annotated[bool, Option("--skip-bad", help="Leave out images that are missing, damaged or hold NaN.")]
LabelColumn = Annotated[
    list[str] | None, Option(help="A table's column of targets, by its heading or its number. May be repeated.")
]
GroupColumn = Annotated[str | None, Option(help="A table's column whose groups must not be split up, or `none`.")]
Disk = Annotated[str | None, Option(help="Past this size, such as 50GB, the least fit networks lose their weights.")]
HangAfter = Annotated[str, Option(help="A trainer that makes no progress for this long is ended.")]
Debug = Annotated[bool, Option("--debug", help="Train in this process, and let exceptions through.")]
Quiet = Annotated[bool, Option("--quiet", help="Print no progress.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Include = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Use only the images that match, such as '*.jpg'. May be repeated."),
]
Exclude = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Leave out files or folders, such as '*_mask.png'. May be repeated."),
]
FromRun = Annotated[
    Path | None, Option("--from", metavar="RUN", help="Start from the best genomes of an earlier run, on any data.")
]
