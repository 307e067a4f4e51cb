"""Tiny models whose tokenizers can write any text, for tests of chat templates."""

from helpers import write_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<|eos|>", "<|bos|>", "<|open|>", "<|close|>", "<|box|>"]
CONTENT = "{{ m.content }}"


def template(assistant=CONTENT, opening=""):
    """Returns a template like ChatML. `assistant` writes an assistant's turn, and `opening` ends a prompt."""
    return (
        "{% for m in messages %}<|open|>{{ m.role }}{{ '\\n' }}"
        f"{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{CONTENT}{{% endif %}}"
        "<|close|>{{ '\\n' }}{% endfor %}"
        f"{{% if add_generation_prompt %}}<|open|>assistant{{{{ '\\n' }}}}{opening}{{% endif %}}"
    )


def byte_tokenizer(chat_template, special_tokens=SPECIAL_TOKENS, adds_bos=False):
    """Returns a tokenizer with a token for each byte and for "12", whose EOS and BOS are the first special tokens."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "12"]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, merges=[("1", "2")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special_tokens)
    eos, bos = special_tokens[:2]
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, bos_token=bos, chat_template=chat_template)


def write_chat_model(folder, tokenizer, **settings):
    defaults = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    write_model(folder, "llama", **defaults | settings)
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return folder
