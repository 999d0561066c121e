r"""Lets lm-evaluation-harness score a Sennit run, with no export. It takes the harness's own flags.

pip install lm-eval
python examples/lm_eval_adapter.py --model sennit --model_args source=runs/tuned --tasks hellaswag

Other `model_args` are `model=FILE.py:CLASS` for a model of your own, and config keys, such as
`parallel.tensor=2` under mpirun.
"""

import numpy as np
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

import sennit

Tokens = list[int]


@register_model("sennit")
class SennitLM(LM):
    def __init__(self, source: str, model: str | None = None, **others: object) -> None:
        super().__init__()
        # The harness adds arguments of its own, such as batch_size. Config keys have a dot.
        settings = {key: value for key, value in others.items() if "." in key}
        self.scorer = sennit.Scorer(source, settings, model=model)
        self.longest = self.scorer.max_positions or 2048
        self.start = self.scorer.eos_id if self.scorer.bos_id is None else self.scorer.bos_id

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return self._score([self._encode_pair(*request.args) for request in requests])

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        totals = []
        for request in requests:
            tokens = self.scorer.encode(request.args[0])
            windows = get_rolling_token_windows(tokens, self.start, self.longest, 1)
            scores = self._score(list(map(make_disjoint_window, windows)))
            totals.append(sum(log_prob for log_prob, _ in scores))
        return totals

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return [self._generate(*request.args) for request in requests]

    def _encode_pair(self, context: str, continuation: str) -> tuple[Tokens, Tokens]:
        """As the harness does for its own models: spaces go with the continuation."""
        if not context:
            return [self.start], self.scorer.encode(continuation)
        start = self.scorer.encode(context.rstrip())
        return start, self.scorer.encode(context + continuation)[len(start) :]

    def _score(self, pairs: list[tuple[Tokens, Tokens]]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would give it."""
        rows = [(start + rest)[-self.longest - 1 :] for start, rest in pairs]
        results = []
        for (_, rest), scores in zip(pairs, self.scorer.score(rows, top_k=1), strict=True):
            first = len(scores.log_probs) - len(rest)
            is_greedy = np.array_equal(scores.top_ids[first:-1, 0], rest)
            results.append((float(scores.log_probs[first:].sum(dtype=np.float64)), is_greedy))
        return results

    def _generate(self, context: str, options: dict) -> str:
        if options.get("do_sample"):
            raise ValueError("Sennit's scorer decodes greedily; set do_sample to false")
        until = options.get("until", [])
        stops, tokens, text = [until] if isinstance(until, str) else until, [], ""
        for token in self.scorer.generate(context, options.get("max_gen_toks", 256)):
            tokens.append(token)
            text = self.scorer.decode(tokens)
            if ends := [text.index(stop) for stop in stops if stop in text]:
                return text[: min(ends)]
        return text


if __name__ == "__main__":
    cli_evaluate()
