"""`log.samples`: what the model makes of some prompts, at each validation."""

from sennit import _core
from sennit.blueprint import Blueprint
from sennit.config import Config
from sennit.inference.decoder import Decoder
from sennit.inference.live import DEVICE_KEYS, frozen_model, settings_of
from sennit.inference.sampling import GREEDY
from sennit.job import together
from sennit.output import say

_NEW_TOKENS = 64


class Samples:
    """It keeps a copy of the weights, which the ranks share by layers. All make the same calls."""

    def __init__(self, config: Config, blueprint: Blueprint) -> None:
        model = frozen_model(config, blueprint)
        self._tokenizer = tokenizer = model.require_tokenizer("log.samples needs data.tokenizer")
        texts, chat = config["log.samples"], model.is_chat
        self._prompts = together(
            lambda: {x: model.encode_prompt(tokenizer, x, chat) for x in texts}
        )
        self._stops = together(lambda: model.stop_tokens(chat))
        settings = settings_of(config, DEVICE_KEYS)
        if config["run.precision"] == "fp8":  # a few rows would not fill its blocks
            settings |= {"run.precision": "bf16", "run.fp8_scaling": None}
        self._decoder = Decoder(
            model, max(map(len, self._prompts.values())) + _NEW_TOKENS, settings
        )
        self._changes: int | None = None

    def show(self, run: _core.Trainer, changes: int) -> None:
        """Frozen weights are copied again only if the caller has made more `changes` to any."""
        self._decoder.predictor.copy_weights(run, changes == self._changes)
        self._changes = changes
        for text, prompt in self._prompts.items():
            answer = self._decoder.generate(prompt, _NEW_TOKENS, self._stops, GREEDY)
            completion = self._tokenizer.decode(list(answer))
            if _core.rank() == 0:
                # Text is quoted, so that it is one line and cannot steer the terminal.
                say(f"step {run.steps_done} sample  {text!r} -> {completion!r}")
