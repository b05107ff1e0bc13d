"""The settings that define a run, from a TOML file and from flags."""

import secrets
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from menndl.errors import PLUGIN_HINT, MenndlError, look_up
from menndl.genome.layers import LAYER_TYPES
from menndl.genome.space import BASIC_SPACE, IMAGING_OPTIONS, SearchSpace
from menndl.task import TASKS, require_metric

Protocol = Literal["fast", "paper"]
Augment = Literal["auto", "none"]
_PAPER_BATCH_SIZE = 64
_MOST_REFITTED_PER_CLASS, _LARGE_VALIDATION_SHARE = 20, 0.2
_STUDENTS_MIX, _EPOCHS_FOR_MIXING = 1.0, 10


class Settings(BaseModel):
    """What is fixed when a run is created. The budget and the hardware may change, so they are not here."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    protocol: Protocol = "fast"
    augment: Augment = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63, default_factory=lambda: secrets.randbelow(2**31))]
    task: str = "classification"
    metric: str = "accuracy"
    epochs: Annotated[float, Field(gt=0, le=100_000)] | None = None
    population: Annotated[int, Field(ge=2)] | None = None
    founders: Literal["designs", "random"] = "designs"
    inherit: Literal["auto", "always", "never"] = "auto"
    strategy: Literal["evolution", "random", "founders"] = "evolution"
    predictor: bool = True
    finals: bool = True
    trade_off: Literal["none", "macs", "latency"] = "none"
    pretrained: Annotated[str, Field(min_length=1)] = "auto"
    simple_models: bool = True
    bags: bool = True
    refit: bool = True
    average_views: bool = True
    balance: bool = True
    max_macs: PositiveInt | None = None
    space: SearchSpace = SearchSpace()

    @model_validator(mode="before")
    @classmethod
    def _paper_has_the_basic_space(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("protocol") != "paper":
            return given
        space = given.get("space", {})
        space = space.model_dump(exclude_unset=True) if isinstance(space, SearchSpace) else space
        return given | {"space": BASIC_SPACE | space} if isinstance(space, dict) else given

    @model_validator(mode="before")
    @classmethod
    def _no_network_exceeds_the_model(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and isinstance(limit := given.get("max_macs"), int) and limit > 0):
            return given
        space = given.get("space", {})
        space = space.model_dump(exclude_unset=True) if isinstance(space, SearchSpace) else space
        if not (isinstance(space, dict) and isinstance(own := space.get("max_macs") or limit, int)):
            return given
        return given | {"space": space | {"max_macs": min(own, limit)}}

    @model_validator(mode="before")
    @classmethod
    def _each_task_has_its_metric(cls, given: Any) -> Any:
        task = TASKS.get(str(given.get("task"))) if isinstance(given, dict) else None
        return {"metric": task.fitness_metrics[0]} | given if task else given

    @model_validator(mode="after")
    def _choices_fit_together(self) -> Self:
        if self.task not in TASKS:
            raise ValueError(f"task should be one of {', '.join(TASKS)}")
        if self.protocol == "paper" and self.metric != (usual := TASKS[self.task].fitness_metrics[0]):
            raise ValueError(f"the paper protocol ranks by {usual}; remove `metric`, or use the fast protocol")
        if self.protocol == "paper" and self.pretrained not in ("auto", "none"):
            raise ValueError("the paper protocol trains from scratch; remove `pretrained`, or use the fast protocol")
        if self.trade_off != "none" and not self.uses_predictor:
            raise ValueError("`trade_off` needs the predictor, and so the fast protocol")
        return self

    @property
    def uses_predictor(self) -> bool:
        return self.predictor and self.protocol == "fast"

    @property
    def follows_portfolio(self) -> bool:
        """Whether the search tries every kind of network. The controls train plain ones from scratch."""
        return self.starts_from_designs and self.strategy == "evolution"

    @property
    def may_use_pretrained(self) -> bool:
        """Whether pretrained networks may take part. The controls have them only by name."""
        return self.follows_portfolio if self.pretrained == "auto" else self.pretrained != "none"

    @property
    def has_simple_models(self) -> bool:
        """Whether the simple models are fitted. The controls have none."""
        return self.simple_models and self.follows_portfolio

    @property
    def may_bag(self) -> bool:
        """Whether a network may be several trainings, which multiplies its cost and leaves no weights to inherit."""
        unlimited = self.trade_off == "none" and not (self.space.max_macs or self.space.max_parameters)
        return self.bags and self.shares_validation and unlimited and not self.children_inherit and not self.epochs

    @property
    def balances_classes(self) -> bool:
        return self.balance and self.metric in TASKS[self.task].balanced_metrics

    @property
    def breeds_by_loss(self) -> bool:
        """Whether the metric is a default that moves in steps, so that the loss says the same with less noise."""
        return self.metric in TASKS[self.task].stepwise_metrics

    @property
    def may_average_views(self) -> bool:
        """Whether predictions may be averaged over mirror images, which multiplies their cost."""
        return self.average_views and self.protocol == "fast" and self.trade_off == "none" and not self.space.max_macs

    @property
    def may_have_rungs(self) -> bool:
        """Whether a timed search promotes its best genomes to longer trainings, which changes their size."""
        return self.finals and self.uses_predictor and self.epochs is None and self.trade_off == "none"

    @property
    def shares_validation(self) -> bool:
        return self.protocol == "fast"

    @property
    def starts_from_designs(self) -> bool:
        return self.founders == "designs" and self.protocol == "fast"

    @property
    def children_inherit(self) -> bool:
        """Whether all children inherit. Without a shared split, a parent has seen its child's validation."""
        return self.inherit == "always" and self.shares_validation

    def refits(self, images: int, classes: int, in_held_out_groups: int = 0) -> bool:
        """Tell whether networks end by learning from the validation images too.

        That pays where a class has few images, or where groups are so few that those held out are a large part of all.
        """
        pays = images <= _MOST_REFITTED_PER_CLASS * classes or in_held_out_groups >= _LARGE_VALIDATION_SHARE * images
        return self.refit and pays and self.shares_validation and not (self.children_inherit or self.distils)

    @property
    def distils(self) -> bool:
        """Whether the search ends by teaching its best network what the ensemble knows."""
        return self.max_macs is not None and self.shares_validation and not TASKS[self.task].gives_masks

    def distillation_mix(self, epochs: float) -> float:
        """Give the strength of mixup for a student that trains this long. In few epochs the images are new enough."""
        return _STUDENTS_MIX if epochs >= _EPOCHS_FOR_MIXING and any(self.searched_space().mix) else 0.0

    def searched_space(self) -> SearchSpace:
        """Narrow `space` to what the protocol and `augment` allow."""
        fixed: dict[str, tuple[Any, ...]] = {}
        if self.protocol == "paper" or self.augment == "none":
            fixed |= {"shift": (0.0,), "flip": (False,), "mix": (0.0,), "erase": (0.0,)}
            fixed |= {name: (off,) for name, off in IMAGING_OPTIONS.items()}
        # A user who knows that one of these keeps the targets may list values.
        unsafe = TASKS[self.task].unsafe_augmentations
        fixed |= {name: (off,) for name, off in unsafe.items() if self.space.is_default(name)}
        if self.protocol == "paper":
            fixed |= {"batch_size": (_PAPER_BATCH_SIZE,), "resize": (False,)}
        return self.space.model_copy(update=fixed)


def resolve_settings(config: Path | None, flags: Mapping[str, object], stored: Settings | None) -> Settings:
    """Combine the flags, the file and the stored run's settings, which the first two must not contradict."""
    given = (_read_toml(config) if config else {}) | {name: value for name, value in flags.items() if value is not None}
    if given.get("task") == "auto":
        del given["task"]
    base = stored.model_dump() if stored else {}
    if stored and isinstance(given.get("space"), dict):
        given["space"] = base["space"] | given["space"]
    try:
        settings = Settings.model_validate(base | given)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(problem) for problem in error.errors())
        raise MenndlError(f"Bad settings{f' (with {config})' if config else ''}: {'; '.join(problems)}.") from None
    if stored and stored.task != settings.task:
        raise MenndlError(f"This run was started with task = {stored.task}. Keep that, or use another --out.")
    # Not checked by the model: a stored run must open without the plugins that it was made with.
    require_metric(settings.metric, settings.task if "task" in settings.model_fields_set else None)
    for kind in settings.space.layers:
        look_up(LAYER_TYPES, kind, "layer in space.layers", PLUGIN_HINT)
    if stored and (conflicts := _differences(stored, settings)):
        raise MenndlError(f"This run was started with {'; '.join(conflicts)}. Keep its settings, or use another --out.")
    return settings


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise MenndlError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise MenndlError(f"The settings file {path} is not UTF-8 text. Save it with the encoding UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise MenndlError(f"The settings file {path} is not valid TOML: {error}.") from None


def _explain(problem: Mapping[str, Any]) -> str:
    location = [part for part in problem["loc"][:2] if isinstance(part, str)]
    name = ".".join(location)
    if problem["type"] == "extra_forbidden":
        known = [*Settings.model_fields, *(f"space.{field}" for field in SearchSpace.model_fields)]
        if name in ("time", "networks", "workers", "device", "dims", "size"):
            return f"{name} belongs on the command line, as --{name}"
        guesses = get_close_matches(name.lower(), known, n=1)
        return f"{name} is not a setting " + (f"(did you mean {guesses[0]}?)" if guesses else "(see docs/commands.md)")
    if problem["type"] == "tuple_type":
        return f"{name} should be a list, such as [{problem['input']!r}]"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{name}: {message}" if name else message


def _differences(old: BaseModel, new: BaseModel) -> list[str]:
    found = []
    for (name, before), (_, after) in zip(old, new, strict=True):
        if isinstance(before, BaseModel):
            found += _differences(before, after)
        elif before != after:
            found.append(f"{name} = {before}, not {after}")
    return found
