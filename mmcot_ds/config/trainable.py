"""Refuses a config whose settings are each valid, but which would not train as its author meant."""

from mmcot_ds.config.schema import Config
from mmcot_ds.config.template import placeholders
from mmcot_ds.core.errors import InputError


def check_trainable(config: Config) -> None:
    teacher, rewards, distils = config.teacher, config.reward.functions, config.uses("opd")
    routes = {name.split("/")[1] for name in config.components}
    distilled = {name.split("/")[1] for name in config.components if name.startswith("opd/")}
    by_verdict, wanted = config.routing.mode == "privileged_wrong", placeholders(teacher.template or "")
    samples = config.rollout.prompts * (1 if config.uses("sft") else config.rollout.samples)
    faults = {
        "SFT trains on the data's completions, and can't share a run with GRPO or OPD, which train on samples.": (
            config.uses("sft") and (distils or config.uses("grpo"))
        ),
        "GRPO needs a reward: set reward.functions, for example to [final_number].": (
            config.uses("grpo") and not rewards
        ),
        "Routing by verdict needs a reward: set reward.functions, for example to [final_number].": (
            (by_verdict or routes != {"all"} or "sibling" in wanted) and not rewards
        ),
        "teacher.path or teacher.weights is set, but nothing uses it: choose --config opd, or set loss.opd/all/text.": (
            not distils and (teacher.path is not None or teacher.weights != "initial" or teacher.always_privileged)
        ),
        "routing.mode is privileged_wrong, but nothing distils the wrong route: set loss.opd/wrong/text.": (
            by_verdict and not distilled & {"all", "wrong"}
        ),
        "teacher.template is set, but no teacher sees it: set routing.mode=privileged_wrong, or "
        "teacher.always_privileged=true.": teacher.template is not None and not config.is_privileged,
        "OPD needs a teacher that differs from the student: set teacher.path, or routing.mode=privileged_wrong.": (
            distils
            and teacher.path is None
            and not config.is_privileged
            and (teacher.weights == "current" or not config.uses("grpo"))
        ),
        "teacher.template names {feedback}, but no built-in reward gives any except 'judge': add that, or your own.": (
            "feedback" in wanted and not any(":" in name or name == "judge" for name in rewards)
        ),
        "teacher.template names {sibling}, which needs rollout.samples of 2 or more.": (
            "sibling" in wanted and config.rollout.samples < 2
        ),
        "GRPO on flow steps needs them to be random: raise rollout.flow.noise, or give grpo's image components no "
        "weight.": not config.rollout.flow.noise
        and any(name.startswith("grpo/") and name.endswith("/image") for name in config.components),
        "grpo.kl_weight is set, but no grpo component has a weight.": config.grpo.kl_weight and not config.uses("grpo"),
        f"trainer.steps_per_batch is more than the batch's {samples} samples.": config.trainer.steps_per_batch
        > samples,
    }
    for message, found in faults.items():
        if found:
            raise InputError(message)
