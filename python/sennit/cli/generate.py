"""`sennit generate`: a sample from a run or a published model, as a sanity check."""

import sys
from collections.abc import Iterator
from dataclasses import replace

from sennit.data.chat_prompt import has_template
from sennit.data.tokenizer import load_tokenizer
from sennit.inference.decoder import Decoder
from sennit.inference.frozen import FrozenModel, using_model
from sennit.inference.sampling import Sampling
from sennit.inference.text import stream_text


def generate(
    source: str,
    prompt: str,
    *,
    tokens: int,
    sampling: Sampling,
    chat: bool | None,
    seed: int,
    family: str | None,
    base: str | None,
    tokenizer_name: str | None,
) -> Iterator[str]:
    """The prompt and then what follows it, a piece at a time; or in a chat, the answer alone.

    Unless `chat` says, a run that was trained through a chat template is prompted through it.
    """

    def begin(model: FrozenModel) -> Iterator[str]:
        if tokenizer_name is not None:
            model = replace(model, tokenizer=load_tokenizer(tokenizer_name))
        tokenizer = model.require_tokenizer("give one with --tokenizer")
        is_chat = model.is_chat if chat is None else chat
        ids = model.encode_prompt(tokenizer, prompt, is_chat)
        decoder = Decoder(model, len(ids) + tokens, {"run.precision": "fp32"}, alone=True)
        decoder.predictor.load(model.read)
        if chat is None and not is_chat and has_template(tokenizer):
            _note("this model has a chat template, which --chat would apply")
        if not decoder.has_cache:
            _note("attention with a prefix has no KV cache, so each token reruns the whole text")
        new = decoder.generate(ids, tokens, model.stop_tokens(is_chat), sampling, seed)
        return stream_text(tokenizer, [] if is_chat else ids, new)

    return using_model(source, family, base, begin)


def _note(text: str) -> None:
    print(f"sennit: {text}", file=sys.stderr)
