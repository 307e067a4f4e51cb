"""The built-in toy model, which is made on the spot so that the default run needs no download."""

import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from mmcot_ds.core.randomness import generator_for
from mmcot_ds.core.text_files import user_cache

NAME = "builtin:toy"


def model_folder() -> Path:
    """Returns the toy model's folder in the user's cache, and writes the model there on first use."""
    folder = user_cache() / "toy-1"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        write_model(draft, "0123456789max(,)=")
        try:
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft)
            if not folder.exists():  # If it exists, another rank was faster and wrote the same bytes.
                raise
    return folder


def write_model(folder: Path, alphabet: str, seed: int = 0, layers: int = 2) -> None:
    """Writes a small Llama with random weights, whose tokenizer has one token for each character of the alphabet."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = {token: number for number, token in enumerate(["<eos>", "<unk>", *alphabet])}
    characters = Tokenizer(models.BPE(vocabulary, merges=[], unk_token="<unk>"))
    characters.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<eos>", unk_token="<unk>").save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=None,
        eos_token_id=0,
    )
    model = LlamaForCausalLM(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.03, generator=generator_for(seed, name))
    # The model's own `save_pretrained` is not used, because it writes nothing on any rank but the first.
    config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
