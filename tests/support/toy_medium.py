"""A medium that is added in one file. After its text, the model paints one colour, drawn from a Gaussian.

It is neither codes nor flow: it has a block, a head, an action and a log-prob of its own.
"""

from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import Tensor, nn

from mmcot_ds import train
from mmcot_ds.core.randomness import generator_for, normals
from mmcot_ds.core.trajectory import Block
from mmcot_ds.layers.batch import PLACE, Queries
from mmcot_ds.layers.image_modules import ImageModules
from mmcot_ds.media.actions import Actions, PackedBatch, TeacherOutput
from mmcot_ds.media.categorical import text_actions
from mmcot_ds.media.medium import Medium
from mmcot_ds.media.packing import pack_sequences, text_rows
from mmcot_ds.media.script import Branch, Denoise
from mmcot_ds.media.sequence_format import SequenceFormat
from mmcot_ds.media.text_only import TextOnly
from mmcot_ds.models.families import FAMILIES
from mmcot_ds.models.spec import ModelSpec
from mmcot_ds.objectives.scores import Scores

CANVAS = 2  # the token from whose hidden state the colour is predicted


@dataclass(frozen=True, eq=False)
class ColourBlock(Block):
    colour: Tensor  # [1, 3]
    old_log_prob: Tensor  # [1]

    kind = "colour"
    modality = "image"
    action_count = 1


def log_prob(mean, colour):
    """Of a unit Gaussian, up to a constant. The channels are added one by one, in an order that no batch changes."""
    red, green, blue = (colour - mean).square().unbind(1)
    return (red + green + blue) * -0.5


@dataclass(frozen=True)
class ColourFormat(SequenceFormat):
    def response_rows(self, trajectory, prompt_rows):
        rows = super().response_rows(trajectory, prompt_rows)
        if trajectory.drawn:
            rows[-2, PLACE] = 0
        return rows


@dataclass(frozen=True)
class ColourActions(Actions):
    lengths: list[int]
    colours: Tensor
    old_log_probs: Tensor

    def teacher_output(self, features, head):
        return TeacherOutput(head(features), head)

    def reducer(self, teacher):
        return lambda means, rows: means

    def scores(self, reduced, teacher, reference):
        log_probs = log_prob(reduced[: len(self.colours)].float(), self.colours)
        zeros = torch.zeros_like(log_probs)
        return Scores(self.lengths, log_probs[:, None], self.old_log_probs[:, None], zeros, zeros, zeros, None)


@dataclass(frozen=True)
class ColourMedium(Medium):
    description = "paints a colour"
    identity = "colour"

    def longest_denoised_block(self, rollout):
        return 2

    def respond(self, request):
        (text,), reason = yield from TextOnly(self.format).respond(request)
        start = len(request.prompt.ids) + len(text.token_ids) - 1  # The last token is not in the cache yet.
        rows = self.format.rows_for(torch.tensor([text.token_ids[-1], CANVAS]), start)
        rows[1, PLACE] = 0
        (mean,) = yield Denoise([Branch(start, rows, [])])
        colour = mean.float() + normals((1, 3), *request.address, "colour").to(request.device)
        block = ColourBlock(torch.tensor([CANVAS, CANVAS]), colour.cpu(), log_prob(mean.float(), colour).cpu())
        return [text, block], reason

    def pack(self, trajectories, settings, device):
        tokens, tables = pack_sequences(trajectories, self.format, device)
        queries = Queries(text_rows(trajectories, tables).to(device), torch.stack([t[-1] for t in tables]).to(device))
        blocks = [trajectory.blocks[-1] for trajectory in trajectories if trajectory.drawn]
        colours = ColourActions(
            [trajectory.drawn for trajectory in trajectories],
            torch.cat([torch.empty(0, 3), *(block.colour for block in blocks)]).to(device),
            torch.cat([torch.empty(0), *(block.old_log_prob for block in blocks)]).to(device),
        )
        text = text_actions(trajectories, self.format, settings, device)
        return PackedBatch(tokens, queries, {"text": text, "image": colours})

    def to_image(self, block):
        return Image.new("RGB", (2, 2), tuple((block.colour[0].sigmoid() * 255).int().tolist()))

    def demonstration(self, ids, images, address, device):
        return TextOnly(self.format).demonstration(ids, images, address, device)


class ColourModules(ImageModules):
    code_size = 0

    def __init__(self, head):
        self.head = head
        self.inputs = []
        self.outputs = [head]

    def embed(self, codes, places, dtype):
        return torch.ones(len(codes), self.head.in_features, dtype=dtype, device=codes.device)


def colour_head(hidden_size):
    head = nn.Linear(hidden_size, 3, bias=False)
    head.weight.data.normal_(0, 0.05, generator=generator_for("colour"))
    return head


class PaintingLlama(ModelSpec):
    def with_image_generation(self, info, model):
        return replace(info, medium=ColourMedium(ColourFormat(**vars(info.medium.format))))

    def load_network(self, files, config):
        network = super().load_network(files, config)
        network.colour_head = colour_head(config.hidden_size)
        return network

    def image_modules(self, network):
        return ColourModules(network.colour_head)


def train_to_paint(config):
    """Lets the Llamas of this rank's process paint, and trains."""
    FAMILIES["llama"] = PaintingLlama()
    train(config)


def redness(completion_images):
    return [images[0].getpixel((0, 0))[0] / 255 for images in completion_images]
