"""The built-in model and task, made on the spot so that the default run needs no download."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from mmcot_ds.core.text_files import user_cache

MODEL = "builtin:toy"
SPLITS = ("builtin:toy-train", "builtin:toy-eval")


def rows(split: str) -> list[dict[str, Any]]:
    """The larger of two digits. One pair in five is held out."""
    held_out = split == SPLITS[1]
    pairs = [(a, b) for a in range(10) for b in range(10) if ((a + 2 * b) % 5 == 1) == held_out]
    return [{"prompt": f"max({a},{b})=", "answer": str(max(a, b))} for a, b in pairs]


def model_folder() -> Path:
    """A random two-layer Llama with a character tokenizer, written to the user's cache on first use."""
    folder = user_cache() / "toy-1"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        write_model(draft, "0123456789max(,)=")
        try:
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft)
            if not folder.exists():  # otherwise another rank was faster, with the same bytes
                raise
    return folder


def write_model(folder: Path, alphabet: str, seed: int = 0, layers: int = 2) -> None:
    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    from mmcot_ds.core.randomness import generator_for

    vocabulary = {token: i for i, token in enumerate(["<eos>", "<unk>", *alphabet])}
    characters = Tokenizer(models.BPE(vocabulary, merges=[], unk_token="<unk>"))
    characters.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<eos>", unk_token="<unk>").save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(vocabulary), hidden_size=64, intermediate_size=128, num_hidden_layers=layers,
        num_attention_heads=4, num_key_value_heads=2, bos_token_id=None, eos_token_id=0,
    )  # fmt: skip
    model = LlamaForCausalLM(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.03, generator=generator_for(seed, name))
    # Not the model's save_pretrained, which writes nothing on any rank but the first.
    config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
