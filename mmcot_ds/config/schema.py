"""Defines every setting, with its type and default. docs/configuration.md says what each setting means."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from mmcot_ds.config.bagel import BagelConfig, FlowConfig
from mmcot_ds.config.base import (
    Beta,
    Count,
    Names,
    NonNegative,
    Number,
    Positive,
    Scale,
    Section,
    Size,
    Temperature,
    Text,
)
from mmcot_ds.config.data import DataConfig
from mmcot_ds.config.rewards import RewardConfig
from mmcot_ds.config.template import placeholders
from mmcot_ds.core.errors import suggest

MODALITIES = ("text", "image")
_ROUTES = ("all", "correct", "wrong", "invalid")
_ROUTES_BY_OBJECTIVE = {"sft": ("all",), "grpo": _ROUTES, "opd": _ROUTES}
# A loss component applies one objective to one modality of the samples on one route.
LOSS_COMPONENTS = tuple(
    f"{objective}/{route}/{modality}"
    for objective, routes in _ROUTES_BY_OBJECTIVE.items()
    for route in routes
    for modality in MODALITIES
)
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
MAX_BATCH = 1_000_000  # samples in one update


class RunConfig(Section):
    """`run` configures the seed, the number of updates, the output folder and what a resume may change."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    updates: Size = 100
    output_dir: Text = "runs/default"
    allow_changes: Names = ()


class LoraConfig(Section):
    """`model.lora` configures LoRA adapters. A rank of 0 means full fine-tuning."""

    rank: Annotated[int, Field(ge=0, le=16_384)] = 0
    alpha: Positive | None = None
    targets: Annotated[Names, Field(min_length=1)] = LORA_TARGETS

    @field_validator("targets")
    @classmethod
    def _check_targets(cls, targets: tuple[str, ...]) -> tuple[str, ...]:
        for target in targets:
            if target not in LORA_TARGETS:
                raise ValueError(f"unknown layer '{target}'. {suggest(target, LORA_TARGETS)}")
        return targets


class VisionConfig(Section):
    """`model.vision` configures a vision-language model's vision tower, and how its input images are prepared."""

    train: bool = False
    split_images: bool | None = None
    max_pixels: Size | None = None


class CodecConfig(Section):
    """`model.codec` configures the codec that turns images into discrete codes and back, for image generation.

    Every setting except `name` belongs to the built-in codec, `pixels`.
    """

    name: Text | None = None
    width: Annotated[int, Field(ge=1, le=1024)] = 16
    height: Annotated[int, Field(ge=1, le=1024)] = 16
    grey: bool = False
    levels: Annotated[int, Field(ge=2, le=256)] = 8
    pixels_per_position: Size = 1

    @model_validator(mode="after")
    def _check_codec(self) -> Self:
        if self.name not in (None, "pixels") and ":" not in str(self.name):
            raise ValueError(f"unknown codec '{self.name}'. Choose 'pixels', or name your own as file.py:function")
        pixel_settings = set(self.model_dump(exclude_defaults=True)) - {"name"}
        if pixel_settings and self.name != "pixels":
            raise ValueError("every setting here except name is for the built-in codec: set model.codec.name=pixels")
        if self.width % self.pixels_per_position:
            raise ValueError("model.codec.pixels_per_position must divide model.codec.width")
        return self


class ModelConfig(Section):
    """`model` configures the student: where its weights are, its compute dtype, and which parts are trained."""

    path: Text
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    activation_checkpointing: bool = False
    lora: LoraConfig = LoraConfig()
    vision: VisionConfig = VisionConfig()
    codec: CodecConfig = CodecConfig()
    bagel: BagelConfig = BagelConfig()

    @model_validator(mode="after")
    def _check_vision_is_frozen_under_lora(self) -> Self:
        if self.lora.rank and self.vision.train:
            raise ValueError("model.vision.train needs full fine-tuning: under LoRA the vision tower stays frozen")
        return self


class TeacherConfig(Section):
    """`teacher` configures the teacher for distillation: its weights, and the privileged prompt that it may read."""

    path: Text | None = None
    weights: Literal["initial", "current", "average"] = "initial"
    average_decay: Beta = 0.99
    shard: bool = False
    template: Text | None = None
    always_privileged: bool = False

    @field_validator("template")
    @classmethod
    def _check_template(cls, template: str | None) -> str | None:
        if template is None:
            return None
        if "prompt" not in placeholders(template):
            raise ValueError("the template must contain {prompt}, or the teacher would not see the question")
        if template.strip() == "{prompt}":
            raise ValueError("there is nothing to show the teacher: add a column, as in {answer}")
        return template

    @model_validator(mode="after")
    def _check_one_source_of_weights(self) -> Self:
        if self.path is not None and self.weights != "initial":
            raise ValueError(
                f"teacher.weights={self.weights} uses the student's own weights, so teacher.path must be unset"
            )
        return self


class RoutingConfig(Section):
    """`routing` configures how samples are sorted into routes by their first reward, and how the routes are treated."""

    mode: Literal["all", "privileged_wrong"] = "all"
    threshold: Number = 1.0
    denominator: Literal["shared", "own"] = "shared"


class RolloutConfig(Section):
    """`rollout` configures the size of a batch, how responses are sampled, and how the rollout engine runs."""

    prompts: Annotated[int, Field(ge=1, le=MAX_BATCH)] = 8
    samples: Annotated[int, Field(ge=1, le=100_000)] = 8
    max_text_tokens: Annotated[int, Field(ge=1, le=10_000_000)] = 256
    max_images: Annotated[int, Field(ge=0, le=1000)] = 0
    image_first: bool = False
    temperature: Temperature = 1.0
    image_temperature: Temperature = 1.0
    guidance: Scale = 1.0
    top_k: Count = 0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    scheduling: Literal["static", "dynamic"] = "dynamic"
    cache_autocast: bool = True
    slots: Size = 64
    cuda_graphs: bool = True
    release_memory: bool = False
    force_caps: bool = False
    flow: FlowConfig = FlowConfig()

    @model_validator(mode="after")
    def _check_image_settings_have_images(self) -> Self:
        if not self.max_images and (self.image_first or self.guidance != 1):
            raise ValueError("rollout.image_first and rollout.guidance need rollout.max_images of 1 or more")
        return self


class GrpoConfig(Section):
    """`grpo` configures the GRPO loss: its variant, clipping, advantage scaling and KL penalty."""

    variant: Literal["dapo", "original", "dr_grpo", "gspo", "cispo"] = "dapo"
    clip_low: Annotated[NonNegative, Field(le=1)] = 0.2
    clip_high: NonNegative = 0.2
    image_clip_low: Annotated[NonNegative, Field(le=1)] = 0.2
    image_clip_high: NonNegative = 0.2
    flow_clip: Annotated[NonNegative, Field(le=1)] = 1e-4
    cispo_cap: Scale = 5.0
    scale_by_std: bool = True
    std_eps: Positive = 1e-4
    kl_weight: NonNegative = 0.0


class OpdConfig(Section):
    """`opd` configures the loss of on-policy distillation: which divergence is used, and over which tokens."""

    divergence: Literal["reverse_kl", "forward_kl", "jsd", "sampled_reverse_kl"] = "reverse_kl"
    jsd_beta: Annotated[float, Field(gt=0, lt=1)] = 0.5
    top_k: Count = 0
    top_k_of: Literal["student", "teacher"] = "student"
    top_k_tail: bool = True
    teacher_temperature: Temperature = 1.0
    clip: Positive | None = None

    @model_validator(mode="after")
    def _check_top_k(self) -> Self:
        if self.top_k and self.divergence == "sampled_reverse_kl":
            raise ValueError("opd.top_k doesn't apply to sampled_reverse_kl, which reads only the sampled token")
        if self.top_k == 1 and not self.top_k_tail:
            raise ValueError("opd.top_k=1 without the tail leaves one token, so the divergence is always zero")
        return self


class TrainerConfig(Section):
    """`trainer` configures AdamW, the learning-rate schedule, and how a batch is cut into steps and micro-batches."""

    lr: NonNegative = 1e-6
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Count = 0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative = 1.0
    steps_per_batch: Size = 1
    passes: Annotated[int, Field(ge=1, le=10_000)] = 1
    microbatch_tokens: Count = 0
    ordered_sum: bool = False
    memory_profile: bool = False


class EvalConfig(Section):
    """`eval` configures how often the model is evaluated on `data.eval`, and on how many prompts and samples."""

    every: Count = 50
    samples: Annotated[int, Field(ge=1, le=100_000)] = 1
    max_prompts: Size | None = None


class CheckpointConfig(Section):
    """`checkpoint` configures how many updates pass between checkpoints, and how many checkpoints are kept."""

    every: Count = 50
    keep: Size = 2


class ParallelConfig(Section):
    """`parallel` configures the device and the backend. A `ds_config` selects DeepSpeed ZeRO instead of FSDP2."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    ds_config: Text | None = None
    timeout_seconds: Annotated[float, Field(gt=0, le=10**9)] = 3600
    allow_shared_gpu: bool = False


class TrackingConfig(Section):
    """`tracking` configures logging to wandb. What is left unset here may come from wandb's environment variables."""

    wandb: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: Text | None = None
    name: Text | None = None
    samples_every: Count = 10


class Config(Section):
    """A Config holds every setting of a job. Use `load_config` to make one.

    `loss` maps the name of a loss component, such as "grpo/all/text", to its weight.
    """

    run: RunConfig = RunConfig()
    model: ModelConfig
    teacher: TeacherConfig = TeacherConfig()
    data: DataConfig
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    routing: RoutingConfig = RoutingConfig()
    loss: dict[str, NonNegative] = {"grpo/all/text": 1.0, "grpo/all/image": 1.0}  # noqa: RUF012
    grpo: GrpoConfig = GrpoConfig()
    opd: OpdConfig = OpdConfig()
    trainer: TrainerConfig = TrainerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    parallel: ParallelConfig = ParallelConfig()
    tracking: TrackingConfig = TrackingConfig()

    @property
    def components(self) -> dict[str, float]:
        """The weight of each loss component that is trained, in the order of `LOSS_COMPONENTS`.

        Components with a weight of zero are left out. So are the image components, unless samples may contain images.
        """
        names = [name for name in LOSS_COMPONENTS if self.rollout.max_images or not name.endswith("/image")]
        return {name: self.loss[name] for name in names if self.loss.get(name, 0)}

    def uses(self, objective: str) -> bool:
        """Returns whether any component of this objective ("sft", "grpo" or "opd") is trained."""
        return any(name.startswith(f"{objective}/") for name in self.components)

    @property
    def is_privileged(self) -> bool:
        """Whether the teacher reads a privileged prompt, which tells it more than the student knows, on any route."""
        return self.routing.mode == "privileged_wrong" or self.teacher.always_privileged

    @field_validator("loss")
    @classmethod
    def _check_component_names(cls, loss: dict[str, float]) -> dict[str, float]:
        for name in loss:
            if name not in LOSS_COMPONENTS:
                raise ValueError(f"unknown component '{name}'. {suggest(name, LOSS_COMPONENTS)}")
        return loss

    @model_validator(mode="after")
    def _check_some_component_has_weight(self) -> Self:
        if not self.components:
            message = "loss: no component has a weight above zero, so there is nothing to learn from."
            if any(self.loss.values()):
                message += " Image components count only if rollout.max_images is 1 or more."
            raise ValueError(message)
        return self

    @model_validator(mode="after")
    def _check_batch_size(self) -> Self:
        batch_size = self.rollout.prompts * self.rollout.samples
        if batch_size > MAX_BATCH and not self.uses("sft"):
            raise ValueError(
                f"rollout.prompts x rollout.samples is {batch_size:,}, and a batch holds at most {MAX_BATCH:,} samples."
            )
        return self
