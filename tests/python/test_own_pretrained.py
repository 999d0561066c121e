"""Published weights in a model of one's own, and its exports."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness import NO_MODEL, tiny
from reference import Published
from sennit import Refusal, Trainer, nn
from sennit.blueprint import make_blueprint
from sennit.hf.export import export
from sennit.models import llama
from test_hugging_face import FOLDER, TARGETS, TOKENS, pretrained, publish

pytestmark = pytest.mark.usefixtures("workspace")


class WithZLoss(llama.Llama):
    def loss(self, logits):
        nn.add_loss("z", 0.01 * nn.logsumexp(logits) ** 2)
        return nn.cross_entropy(logits)


class Sharper(llama.Llama):
    """It has Llama's parameters, and other logits."""

    def __init__(self, c):
        super().__init__(c)
        self.blocks[0].attention.scale = 1


class Extended(llama.Llama):
    def __init__(self, c, width=32):
        super().__init__(c)
        self.blocks = [self.blocks[0], nn.Linear(c.hidden, width), nn.Linear(width, c.hidden)]


class Unrelated(nn.Model):
    def __init__(self, c):
        self.embed, self.blocks = nn.Module(), []
        self.embed.table = nn.Embedding(c.vocab, c.hidden)
        self.embed.forward = self.embed.table
        self.head = nn.Linear(c.hidden, c.vocab)


def own(model):
    return {"model.family": f"{__file__}:{model.__name__}"}


def test_a_subclass_that_keeps_the_architecture_is_exported_as_its_family():
    publish()
    with pretrained(own(WithZLoss)) as trainer:
        result = trainer.step(TOKENS, TARGETS)
        expected = Published(FOLDER).loss(TOKENS, TARGETS)
        assert result.loss - result.metrics["z"] == pytest.approx(expected)
        trainer.save()
        after = trainer.step(TOKENS, TARGETS)
    export("tuned", Path("again"), None)
    assert Published("again").config == Published(FOLDER).config
    assert Published("again").loss(TOKENS, TARGETS) == pytest.approx(
        after.loss - after.metrics["z"]
    )


def test_so_is_one_that_began_from_random_weights_or_was_given_to_the_trainer():
    Trainer(tiny(own(WithZLoss), {"run.dir": "random"})).save()
    export("random", FOLDER, None)
    assert Published(FOLDER).config["model_type"] == "llama"

    shape = make_blueprint(tiny(), None).description.shape
    settings = {"model.pretrained": str(FOLDER), "run.dir": "given"}
    Trainer(tiny(NO_MODEL, settings), WithZLoss(shape)).save()
    export("given", Path("again"), None)
    assert Published("again").loss(TOKENS, TARGETS) == Published(FOLDER).loss(TOKENS, TARGETS)


def test_a_subclass_with_other_logits_is_not():
    publish()
    pretrained(own(Sharper)).save()
    assert "the weights alone" in export("tuned", Path("again"), None)
    assert not Path("again/config.json").exists()


def test_parameters_load_by_name_and_new_ones_are_drawn():
    weights = publish()
    with pretrained(own(Extended)) as trainer:
        lists = dict(line.split(maxsplit=1) for line in trainer.summary.splitlines())
        assert lists["loaded"].startswith("12: embed.weight, blocks.*.attention_norm.weight")
        assert lists["new"] == "2: blocks.*.weight"
        assert lists["unused"].startswith("9: model.layers.*.")
        for name in trainer.parameters().keys() & weights.keys():
            assert np.array_equal(trainer.parameter(name), weights[name])
        assert trainer.parameter("blocks.1.weight").std() == pytest.approx(0.2, rel=0.1)


def test_our_export_of_weights_alone_loads_again():
    publish()
    with pretrained(own(Extended), {"model.args.width": 7}) as trainer:
        trainer.step(TOKENS, TARGETS)
        trainer.save()
        expected = trainer.step(TOKENS, TARGETS).loss
    export("tuned", Path("alone"), None)
    again = {"model.pretrained": "alone", "run.dir": "again"}
    assert pretrained(own(Extended), again).step(TOKENS, TARGETS).loss == expected
    with pytest.raises(Refusal, match="name its class too, as in model.family=.*:Extended"):
        pretrained(again)


def test_what_cannot_be_loaded_is_refused():
    publish()
    with pytest.raises(Refusal, match="no parameter of the model has a tensor in exported"):
        pretrained(own(Unrelated))
    with pytest.raises(Refusal, match="blocks.1.weight is not in exported, and under LoRA"):
        pretrained(own(Extended), {"lora.rank": 2})
    with pytest.raises(Refusal, match=r"is \[50, 32\], but the model needs \[60, 32\]"):
        pretrained(own(WithZLoss), {"model.ffn": 60})
    settings = json.loads((FOLDER / "config.json").read_text())
    (FOLDER / "config.json").write_text(json.dumps(settings | {"mlp_bias": True}))
    with pytest.raises(Refusal, match="cannot take a shape and model.args.*mlp_bias"):
        pretrained(own(Sharper))
