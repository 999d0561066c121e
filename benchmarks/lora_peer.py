"""transformers with PEFT, fine-tuning on chats. The last line printed is one JSON object.

It packs as TRL does: whole conversations end to end without padding, with positions that restart.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import peft
import torch
import transformers

IGNORED = -100
Tokens = tuple[list[int], list[int]]


def tokenize(tokenizer: transformers.PreTrainedTokenizerBase, messages: list[dict]) -> Tokens:
    """Of one question and its answer: the tokens, and their labels."""
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template(messages)["input_ids"]
    return whole, [IGNORED] * len(prompt) + whole[len(prompt) :]


def pack(chats: list[Tokens], length: int) -> list[list[Tokens]]:
    rows: list[list[Tokens]] = [[]]
    for chat in chats:
        if sum(len(ids) for ids, _ in [*rows[-1], chat]) > length:
            rows.append([])
        rows[-1].append(chat)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="Sennit's, as JSON")
    parser.add_argument("mode", choices=["eager", "compile"])
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    config = json.loads(args.config.read_text())
    name, data = config["model"]["pretrained"], config["data"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    records = map(json.loads, Path(data["train"]).read_text().splitlines())
    rows = iter(pack([tokenize(tokenizer, each["messages"]) for each in records], data["seq_len"]))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=config["lora"]["rank"], target_modules="all-linear")
    ).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-4, fused=True)
    forward = torch.compile(model, dynamic=True) if args.mode == "compile" else model

    steps = []
    for _ in range(2 + args.steps):
        batch = [next(rows) for _ in range(config["train"]["global_batch"])]
        answers = sum(label != IGNORED for row in batch for _, labels in row for label in labels)
        start = time.perf_counter()
        for row in batch:
            forward(
                input_ids=torch.tensor([[token for ids, _ in row for token in ids]]),
                labels=torch.tensor([[label for _, labels in row for label in labels]]),
                position_ids=torch.tensor([[i for ids, _ in row for i in range(len(ids))]]),
                num_items_in_batch=answers,
                use_cache=False,
            ).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps.append((answers, time.perf_counter() - start))
    answers, seconds = map(sum, zip(*steps[2:], strict=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(json.dumps({"tokens_per_s": answers / seconds, "peak_rss_mib": peak}))


if __name__ == "__main__":
    main()
