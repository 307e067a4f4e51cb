"""A model family that is added in one file: Mistral, for configs without a sliding window."""

from mmcot_ds import train
from mmcot_ds.models.families import FAMILIES
from mmcot_ds.models.spec import ModelSpec


class MistralSpec(ModelSpec):
    decoder_types = ("mistral",)

    def unsupported(self, config):
        return "sliding-window attention" if config.sliding_window else super().unsupported(config)


def train_with_mistral(config):
    """Enters the family in the table of this rank's process, and trains."""
    FAMILIES["mistral"] = MistralSpec()
    train(config)
