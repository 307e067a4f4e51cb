"""Loads models as a user of transformers would, in version 4 or 5, and records what they compute.

As a program it takes an image, a file for the results, and the folders of the models.
"""

import sys
from pathlib import Path

import torch
import transformers
from PIL import Image

TEXT = "<|turn|>12+ab abc=?<|end|><|turn|>\n" + "0123456789" * 6


@torch.no_grad()
def behaviour(folder, image, **image_settings):
    """Returns the token ids of a text, its logits alone and after an image, the stop tokens and the like."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = dict(tokenizer(TEXT, return_tensors="pt"))
    result = {
        "inputs": sorted(inputs),
        "ids": inputs["input_ids"].tolist(),
        "plain text": tokenizer.decode(inputs["input_ids"][0], skip_special_tokens=True),
        "chat template": tokenizer.chat_template,
        "boi token": getattr(tokenizer, "boi_token", None),
    }
    takes_images = (folder / "preprocessor_config.json").exists()
    loader = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(folder)
    result["logits"] = model(**inputs, use_cache=False).logits
    if takes_images:
        inputs = _inputs_with_image(model.config, folder, inputs["input_ids"], image, image_settings)
        result["pixels"] = inputs["pixel_values"]
        result["logits after an image"] = model(**inputs, use_cache=False).logits
    result["stop tokens"] = sorted(torch.tensor(model.generation_config.eos_token_id).flatten().tolist())
    return result


def _inputs_with_image(config, folder, text_ids, image, settings):
    is_version_4 = transformers.__version__.startswith("4.")
    name = {"smolvlm": "SmolVLM", "janus": "Janus"}.get(config.model_type, "Qwen2VL")
    # These are the PIL processors. The others need torchvision.
    processor_class = getattr(transformers, f"{name}ImageProcessor" if is_version_4 else f"{name}ImageProcessorPil")
    processor = processor_class.from_pretrained(folder, **settings)
    inputs = dict(processor([Image.open(image).convert("RGB")], return_tensors="pt"))
    if name == "Qwen2VL":
        count = len(inputs["pixel_values"]) // processor.merge_size**2
        marks = [config.vision_start_token_id, *[config.image_token_id] * count, config.vision_end_token_id]
    else:
        tiles = inputs["pixel_values"].shape[:-3].numel()
        marks = [config.image_token_id] * 4 * tiles
    inputs["input_ids"] = torch.cat([torch.tensor([marks]), text_ids], dim=1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if name == "Qwen2VL" and not is_version_4:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == config.image_token_id).int()
    return inputs


if __name__ == "__main__":
    image, results, *folders = map(Path, sys.argv[1:])
    torch.save((transformers.__version__, {folder.name: behaviour(folder, image) for folder in folders}), results)
