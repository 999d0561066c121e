"""`sennit report`, in a real browser too where there is one."""

import html
import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import LLAMA3_SCALING, metrics, run_sennit, tiny, write_config
from sennit import Trainer
from sennit.cli import main
from sennit.report.timeline import Timeline

pytestmark = pytest.mark.usefixtures("workspace")

AWKWARD = '<img src=x><b>&amp;"é"%{x}$body<!--<script>'
BROWSER = shutil.which("chromium")


def train(*changes):
    with Trainer(tiny(*changes)) as trainer:
        list(trainer)


def report(*words):
    """The text of the page's body, and its charts by their titles."""
    assert main(["report", *words]) == 0
    page = Path("report.html").read_text()
    body = page[page.index("<body>") : page.index("<script>")].replace("<wbr>", "")
    charts = json.loads(re.search(r"^const charts = (.*);$", page, re.MULTILINE)[1])
    titles = re.findall("<figcaption>(.*?) <span>", body)
    return html.unescape(re.sub(r"(<.*?>|\s)+", " ", body)), dict(zip(titles, charts, strict=True))


def write_metrics(run, lines):
    Path(run).mkdir()
    Path(run, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def part(chart, name):
    [found] = (each for each in chart["data"] if each.get("name") == name and "yaxis" not in each)
    return found


def test_a_pipeline_is_shown_measured_beside_planned():
    layout = {"parallel.pipeline": 2, "train.micro_batch": 2, "debug.trace_steps": [2, 3]}
    run_sennit("train", write_config(layout, {"checkpoint.every": 9, "train.stop_at": 4}), ranks=2)
    Path("train.bin").rename("moved.bin")  # a report needs no data
    _, charts = report("run")

    allocated = json.loads(Path("run/run.json").read_text())["memory"]["device"]
    assert list(allocated) == [each["name"] for each in charts["Memory"]["data"]]
    for category in allocated:
        assert part(charts["Memory"], category)["x"] == [allocated[category] / 1024] * 2
    for title in ("Step 3, measured", "Planned for this machine"):
        for name in ("forward", "backward"):
            bars = part(charts[title], name)
            assert set(zip(bars["y"], bars["text"], strict=True)) == {
                (rank, micro_batch) for rank in (0, 1) for micro_batch in "0123"
            }

    Path("moved.bin").rename("train.bin")
    train({"checkpoint.every": 9})  # on one rank, which is not what was traced
    text, charts = report("run", "--cluster", "dgx-h100")
    assert "pipeline 1 x data 1" in text
    assert charts["Planned for dgx-h100"]["layout"]["yaxis"]["ticktext"] == ["rank 0 ", "rank 1 "]
    losses = [line["loss"] for line in metrics()]
    assert part(charts["Loss"], "run")["y"] == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"model.family": "gpt2", "model.kv_heads": None, "train.steps": None, "train.epochs": 0.2},
        {"model.family": "mistral", "model.sliding_window": 4, "run.precision": "bf16"},
        {"model.rope_scaling": LLAMA3_SCALING, "lora.rank": 2, "data.validation": 0.2},
        {"model.family": "qwen3", "offload.optimizer": "nvme", "offload.dir": "swap"},
    ],
)
def test_every_kind_of_run_is_planned(changes):
    train(changes, {"debug.trace_steps": [2]})
    text, charts = report("run", "--cluster", "dgx-h100")
    assert {"Step 2, measured", "Planned for dgx-h100"} <= charts.keys(), text


def test_each_routers_load_is_drawn():
    train({"model.family": "qwen3_moe", "model.experts": 8, "model.experts_per_token": 2})
    _, charts = report("run", "--cluster", "dgx-h100")
    assert "Planned for dgx-h100" in charts
    for title, field in (("Experts&#x27; load", "expert_load"), ("Idle experts", "idle_experts")):
        [heatmap] = charts[title]["data"]
        assert len(heatmap["y"]) == 4
        for router, row in zip(heatmap["y"], heatmap["z"], strict=True):
            assert row == pytest.approx([line[field][router] for line in metrics()], rel=1e-5)


def test_a_sweep_is_ranked_with_its_settings_and_branches():
    common = {"data.validation": "validation", "train.eval_every": 2, "checkpoint.every": 4}
    common |= {"log.parameter_norms_every": 2}
    train(common, {"run.dir": "old/slow", "optimizer.lr": 1e-5})
    train(common, {"run.dir": "old/fast", "debug.check_finite": True})
    train(common, {"run.dir": "old/on", "checkpoint.load": "old/fast@4", "train.steps": 8})
    Path("old").rename("moved")
    text, charts = report("moved/slow", "moved/fast", "moved/on", "--cluster", "dgx-h100")

    logs = {name: metrics(f"moved/{name}") for name in ("slow", "fast", "on")}
    best, second, _ = sorted(logs, key=lambda name: logs[name][-1]["validation_loss"])
    loss = logs[best][-1]["validation_loss"]
    assert re.search(f"{best} has the lowest validation loss: {loss:#.5g}, .* below {second}", text)
    assert "different numbers of tokens" in text
    assert "run optimizer.lr train.steps validation" in text and "slow 1.0e-05 6" in text
    assert "on from fast at step 4 0.01 8" in text
    assert "Other settings that differ (1)" in text and "debug.check_finite" in text

    _, fast, branch, fork = charts["Validation loss"]["data"]
    assert (fast["x"], branch["x"], fork["x"]) == ([2, 4, 6], [6, 8], [4, 6])
    assert fork["y"] == [fast["y"][1], branch["y"][0]]
    assert fast["tokens"] == [line["tokens"] for line in logs["fast"][1::2]]
    norms = logs["on"][-1]["weight_norms"]
    total = part(charts["Weight norm"], "on")["y"][-1]
    assert total == pytest.approx(math.hypot(*norms.values()), rel=1e-5)
    [heatmap] = charts["Weight norms"]["data"]
    drawn = {name: row[-1] for name, row in zip(heatmap["y"], heatmap["customdata"], strict=True)}
    assert drawn == pytest.approx(norms, rel=1e-2)


def test_a_run_that_diverged_does_not_win_by_an_earlier_step():
    for name, losses in {"diverged": [1.0, None], "steady": [3.0, 2.0]}.items():
        write_metrics(name, [{"step": i + 1, "validation_loss": x} for i, x in enumerate(losses)])
    write_metrics("unvalidated", [{"step": 1, "loss": 0.5}, {"step": 2, "loss": None}])
    text, _ = report("unvalidated", "diverged", "steady")
    assert "steady has the lowest validation loss: 2.0000." in text
    assert "diverged not finite 1.0000 at 1 2 unvalidated its last loss is not finite" in text
    assert "has the lowest" not in report("steady")[0]


def test_without_validation_one_lucky_batch_does_not_win():
    for name, (usual, last) in {"lucky": (3.0, 1.0), "steady": (2.0, 2.0)}.items():
        losses = [usual] * 99 + [last]
        write_metrics(name, [{"step": i + 1, "loss": loss} for i, loss in enumerate(losses)])
    text, charts = report("lucky", "steady")
    assert "steady has the lowest training loss: 2.0000, which is 0.6 below lucky" in text
    assert list(charts) == ["Loss"]


def test_each_metric_and_validation_set_has_a_panel():
    first = {"step": 1, "initial_validation_loss": 4, "model/z": -1, "gradient_norms": {"w": 0}}
    last = {"step": 2, "validation_loss": 3, "validation_losses": {"code": 2, "web": 4}}
    last |= {"model/z": 1, "validation/accuracy": 0.5, "gradient_norms": {"w": None}}
    write_metrics("run", [first, last])
    _, charts = report("run")
    assert charts.pop("Gradient norms")["data"][0]["customdata"] == [[0, None]]
    assert {title: [part(each, "run")[k] for k in "xy"] for title, each in charts.items()} == {
        "Validation loss": [[0, 2], [4, 3]],
        "Validation loss on code": [[2], [2]],
        "Validation loss on web": [[2], [4]],
        "validation/accuracy": [[2], [0.5]],
        "model/z": [[1, 2], [-1, 1]],
    }


def test_keys_that_a_release_did_not_know_are_no_difference():
    shutil.copytree(Path(__file__).parent / "released/run", "old")
    shutil.copytree("old", "new")
    about = json.loads(Path("new/run.json").read_text())
    about["config"] = about["config"].replace("  seed: 7\n", "  seed: 8\n  fp8_scaling: auto\n")
    Path("new/run.json").write_text(json.dumps(about))
    text, _ = report("old", "new", "--cluster", "dgx-h100")
    assert "run run.seed validation" in text and "which is level with new" in text
    assert "Other settings" not in text


def test_a_long_run_is_thinned_and_keeps_its_spikes_and_skips():
    lines = [{"step": step, "loss": 2.0, "skipped": False} for step in range(1, 30_001)]
    lines[12_344]["loss"] = 9.0
    for line in lines[20_000:20_100]:
        line.update(loss=None, skipped=True)
    write_metrics("long", lines)
    write_metrics("empty", [])
    with Path("long/metrics.jsonl").open("a") as file:
        file.write('{"step": 30001, "lo')  # as a live job may have left it
    text, charts = report("long", "empty")
    band, line, crosses = charts["Loss"]["data"]
    assert (len(line["x"]), set(line["y"]), max(band["y"])) == (1000, {2.0, None}, 9.0)
    assert crosses["x"][0] == 20_001
    assert sum(int(words.split()[0]) for words in crosses["text"]) == 100
    assert "30,000" in text and "no run.json" in text


@pytest.mark.parametrize("first_id", [0, 1])
def test_a_timeline_of_any_size_has_few_enough_bars(first_id):
    events = [
        {"ph": "X", "name": "linear", "pid": first_id + rank, "tid": first_id, "ts": i, "dur": 1}
        | {"args": {"phase": "FB"[i % 2], "micro_batch": i // 2}}
        for rank in range(4)
        for i in range(10_000)
    ]
    timeline = Timeline(events, stride=2)
    drawn = [size for each in timeline.chart(timeline.length)["data"] for size in each["x"]]
    assert len(drawn) <= 2002
    assert (timeline.length, sum(drawn), timeline.busy_share) == pytest.approx((10, 20, 1))


def test_a_pass_is_one_bar_though_something_brief_interrupts_it():
    backward = {"phase": "B", "micro_batch": 0}
    events = [
        {"ph": "X", "name": "linear", "pid": 0, "tid": 0, "ts": ts, "dur": dur, "args": args}
        for ts, dur, args in ((0, 2000, backward), (2000, 1, {}), (2001, 1999, backward))
    ]
    [bars] = Timeline(events, stride=1).chart(4)["data"]
    assert (bars["name"], bars["x"]) == ("backward", [4])


def test_a_long_name_leaves_room_for_the_charts():
    name = f"sweep-{'x' * 200}-lr3"
    write_metrics(name, [{"step": 1, "loss": 2.0}])
    text, charts = report(name)
    assert name in text
    assert re.fullmatch("sweep-x{16}…x{17}-lr3", charts["Loss"]["data"][0]["name"])


def test_a_run_directory_chooses_no_code_to_run():
    Path("mine.py").write_text("from sennit.models.llama import Llama as Mine\nopen('ran', 'w')")
    train({"model.family": "mine.py:Mine"})
    Path("ran").unlink()
    text, charts = report("run", "--cluster", "dgx-h100")
    assert "pass --model mine.py:Mine" in text and "No step was traced" in text
    assert "Memory" in charts and not Path("ran").exists()
    assert "Planned for dgx-h100" in report("run", "--cluster=dgx-h100", "--model=mine.py:Mine")[1]


@pytest.mark.parametrize(
    ("file", "text", "words", "said"),
    [
        ("notes", "", ["elsewhere"], "elsewhere is not a run directory"),
        ("metrics.jsonl", '{"step": 1}\n[]\n', [], "metrics.jsonl:2 is not a step's line"),
        ("metrics.jsonl", '{"step": 1, "loss": {}}\n', [], "metrics.jsonl:1 is not a step's line"),
        ("run.json", '{"version": 2}', [], "run.json is of version 2"),
        ("run.json", '{"version": 1}', [], "run.json is not as Sennit wrote it"),
        ("traces/step-00000001.json", "{", [], "step-00000001.json is not JSON"),
        ("notes", "", ["--cluster", "dgx-h10"], "one of dgx-a100, dgx-h100"),
        ("mine.yaml", "device: 3", ["--cluster", "run/mine.yaml"], "run/mine.yaml"),
        ("notes", "", ["-o", "run"], "cannot write run"),
    ],
)
def test_refusals(capsys, file, text, words, said):
    write_metrics("run", [{"step": 1}])
    Path("run/traces").mkdir()
    Path("run", file).write_text(text)
    assert main(["report", "run", *words]) == 2
    assert said in capsys.readouterr().err
    assert not Path("report.html").exists()


@pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")
def test_a_browser_draws_every_chart_and_names_stay_text(workspace):
    train({"run.dir": AWKWARD.replace("$", "$$"), "debug.trace_steps": [2]})
    diverged = {"step": 1, "loss": None, "grad_norm": None, "skipped": True}
    write_metrics("diverged", [diverged | {f"model/{AWKWARD}": 1, "weight_norms": {AWKWARD: 1}}])
    _, charts = report(AWKWARD, "diverged", "--cluster", "dgx-h100")
    use_the_controls = """<script>
      document.querySelectorAll("details").forEach(each => each.open = true);
      control("unit").value = "tokens";
      control("log-x").checked = control("log-y").checked = true;
      drawCurves();
      drawUnfolded();
      Plotly.Fx.hover(places[0], [{curveNumber: 0, pointNumber: 2}]);
    </script>"""
    with Path("report.html").open("a") as file:
        file.write(use_the_controls)
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        f"--user-data-dir={workspace}/profile",
    ]
    options += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options += ["--enable-logging=stderr", "--virtual-time-budget=5000", "--dump-dom"]
    page = (workspace / "report.html").as_uri()
    command = [BROWSER, *options, page]
    browser = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True)
    assert "CONSOLE" not in browser.stderr  # no exception, and no request that the page forbids
    body = browser.stdout[browser.stdout.index("<body>") : browser.stdout.index("<script>")]
    assert body.count('class="cartesianlayer"') == len(charts) == 10
    assert len(re.findall('class="js-line"', body)) >= 4 and 'class="trace bars"' in body
    shown = [html.unescape(words) for words in re.findall(r">([^<>]+)</text>", body)]
    assert shown.count(AWKWARD) == 2  # The hint has the run's name, and a row the parameter's.
    assert shown.count("tokens") == 6
    assert "<img" not in re.sub('="[^"]*"', "", body)
