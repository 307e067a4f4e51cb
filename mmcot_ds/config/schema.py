"""Every setting, with its type and default. docs/configuration.md describes them."""

import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from mmcot_ds.errors import suggest

LOSS_COMPONENTS = ("grpo/all/text", "opd/all/text")
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def _listed(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_listed)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class RunConfig(Section):
    seed: Annotated[Count, Field(lt=2**63)] = 0
    updates: Size = 100
    output_dir: Text = "runs/default"


class LoraConfig(Section):
    rank: Count = 0
    alpha: Positive | None = None
    targets: Annotated[Names, Field(min_length=1)] = LORA_TARGETS

    @field_validator("targets")
    @classmethod
    def _known_layers(cls, targets: tuple[str, ...]) -> tuple[str, ...]:
        for target in targets:
            if target not in LORA_TARGETS:
                raise ValueError(f"unknown layer '{target}'. {suggest(target, LORA_TARGETS)}")
        return targets


class ModelConfig(Section):
    path: Text
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    activation_checkpointing: bool = False
    lora: LoraConfig = LoraConfig()


class TeacherConfig(Section):
    path: Text | None = None


class DataConfig(Section):
    train: Text
    eval: Text | None = None
    shuffle: bool = True
    chat_template: bool = True
    system_prompt: Text | None = None


class RolloutConfig(Section):
    prompts: Size = 8
    samples: Size = 8
    max_text_tokens: Size = 256
    temperature: Positive = 1.0
    top_k: Count = 0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    scheduling: Literal["static", "dynamic"] = "dynamic"
    cache_autocast: bool = True
    slots: Size = 64
    cuda_graphs: bool = True
    release_memory: bool = False


class RewardConfig(Section):
    functions: Names = ()
    weights: Annotated[tuple[float, ...], BeforeValidator(_listed)] | None = None
    format_pattern: Text = r"(?i)(####|\\boxed\{|<answer>|answer is|answer:)\s*[^\s}<]"

    @field_validator("format_pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.functions):
            raise ValueError(f"{len(self.weights)} reward.weights for {len(self.functions)} reward.functions")
        return self


class GrpoConfig(Section):
    clip_low: Annotated[NonNegative, Field(le=1)] = 0.2
    clip_high: NonNegative = 0.2
    scale_by_std: bool = True
    std_eps: Positive = 1e-4


class TrainerConfig(Section):
    lr: NonNegative = 1e-6
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Count = 0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative = 1.0
    microbatch_tokens: Count = 0


class EvalConfig(Section):
    every: Count = 50
    samples: Size = 1
    max_prompts: Size | None = None


class CheckpointConfig(Section):
    every: Count = 50
    keep: Size = 2


class ParallelConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    ds_config: Text | None = None
    timeout_seconds: Positive = 3600
    allow_shared_gpu: bool = False


class TrackingConfig(Section):
    wandb: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: Text = "mmcot-ds"
    name: Text | None = None
    samples_every: Count = 10


class Config(Section):
    run: RunConfig = RunConfig()
    model: ModelConfig
    teacher: TeacherConfig = TeacherConfig()
    data: DataConfig
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    loss: dict[str, NonNegative] = {"grpo/all/text": 1.0}
    grpo: GrpoConfig = GrpoConfig()
    trainer: TrainerConfig = TrainerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    parallel: ParallelConfig = ParallelConfig()
    tracking: TrackingConfig = TrackingConfig()

    def uses(self, objective: str) -> bool:
        """Whether a component of this objective has weight."""
        return any(weight > 0 and name.startswith(f"{objective}/") for name, weight in self.loss.items())

    @field_validator("loss")
    @classmethod
    def _known_components(cls, loss: dict[str, float]) -> dict[str, float]:
        for name in loss:
            if name not in LOSS_COMPONENTS:
                raise ValueError(f"unknown component '{name}'. {suggest(name, LOSS_COMPONENTS)}")
        if not any(loss.values()):
            raise ValueError("no component has a weight above zero, so there is nothing to learn from")
        return loss

    @model_validator(mode="after")
    def _objectives_have_their_inputs(self) -> Self:
        if self.uses("grpo") and not self.reward.functions:
            raise ValueError("GRPO needs a reward: set reward.functions, for example to [final_number]")
        if self.uses("opd") and self.teacher.path is None:
            raise ValueError("OPD needs a teacher: set teacher.path")
        if self.teacher.path is not None and not self.uses("opd"):
            raise ValueError("teacher.path is set, but nothing uses it: choose --config opd, or set loss.opd/all/text")
        return self
