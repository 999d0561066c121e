"""transformers and PEFT, as an oracle. It runs on PyTorch's interpreter, and has no Sennit.

Each line of its input is a call, as JSON, and it answers each with a line.
"""

import json
import sys
import traceback

import torch
import transformers


def make(folder, kind, settings, dtype, shard_size, loader="AutoModelForCausalLM"):
    """Saves a random model, in which no gain is 1, no bias is 0 and no attention is flat."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = getattr(transformers, loader).from_config(config)
    with torch.no_grad():
        biases = [each for name, each in model.named_buffers() if "correction_bias" in name]
        for parameter in [*model.parameters(), *biases]:
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)


def count_parameters(folder):
    """Of the text model."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config.get_text_config())
    return model.num_parameters()


def loss(folder, sequences, adapter=None, loader="AutoModelForCausalLM"):
    """The mean over each sequence's tokens but the first, in fp32."""
    model, report = getattr(transformers, loader).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    if adapter is not None:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    total = 0
    with torch.no_grad():
        for ids in torch.tensor(sequences):
            logits = model.eval()(ids[None, :-1]).logits[0]
            total += torch.nn.functional.cross_entropy(logits.double(), ids[1:]).item()
    return total / len(sequences)


def _load(folder, adapter=None, tokens=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if tokens is not None:
        model.resize_token_embeddings(tokens)
    if adapter is not None:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()


def log_probs(folder, rows, adapter=None, tokens=None):
    """Of each row's tokens but the first. With `tokens`, the embedding is resized first."""
    model, results = _load(folder, adapter, tokens), []
    with torch.no_grad():
        for ids in map(torch.tensor, rows):
            logits = model(ids[None]).logits[0, :-1].double()
            results.append(logits.log_softmax(-1)[range(len(logits)), ids[1:]].tolist())
    return results


def greedy(folder, prompt, most):
    """The new tokens."""
    [ids] = _load(folder).generate(torch.tensor([prompt]), max_new_tokens=most, do_sample=False)
    return ids[len(prompt) :].tolist()


def adapt(folder, out, settings, adapter=None):
    """Saves a new adapter of these settings, or the one given, after a change of all it trains."""
    import peft

    torch.manual_seed(0)
    if adapter is None:
        model = peft.get_peft_model(
            _load(folder), peft.LoraConfig(task_type="CAUSAL_LM", **settings)
        )
    else:
        model = peft.PeftModel.from_pretrained(_load(folder), adapter, is_trainable=True)
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.add_(0.01 * torch.randn_like(parameter))
    model.save_pretrained(out)


def encode(folder, text):
    return transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids


def encode_by_the_file(folder, text):
    """AutoTokenizer of transformers 5 would drop SmolLM2's rule for digits; see docs/data.md."""
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)(text).input_ids


def chat(folder, messages, tools=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, tools, tokenize=False)


def generate(folder, prompt, most, loader="AutoTokenizer"):
    """The greedy continuation of a text or a conversation, called as model cards do."""
    tokenizer = getattr(transformers, loader).from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    [ids] = model.generate(**inputs, max_new_tokens=most, do_sample=False)
    return tokenizer.decode(ids[inputs["input_ids"].shape[1] :])


def version():
    return transformers.__version__


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, arguments = json.loads(line)
        function = globals()[name]
        try:
            answer = {"result": function(*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
