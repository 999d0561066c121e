"""`data.cache`, `data.bad_records`, and the limits on records and templates."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from chat_templates import turns
from harness import RANK_VARIABLE, run_sennit, tiny, write_config
from sennit import Error, Refusal, Trainer
from sennit.cli import main
from sennit.data.chat import ChatReader
from sennit.data.chat_cache import ChatCache
from sennit.data.tokenizer import load_tokenizer
from test_chat import CHAT, TEMPLATE, read, write_many, write_records, write_words

pytestmark = pytest.mark.usefixtures("workspace")

GOOD = {"prompt": "to", "completion": "be"}


def cache_of(changes=()):
    config = tiny(CHAT, {"data.cache": "cache"}, dict(changes))
    return ChatCache(config, load_tokenizer("words"), ["chat.jsonl"])


def names():
    return sorted(file.name for file in Path("cache").iterdir())


def forbid_tokenizing(monkeypatch):
    monkeypatch.setattr(ChatReader, "read", lambda *_: pytest.fail("it tokenizes again"))


def test_a_second_start_tokenizes_nothing_and_says_the_same(monkeypatch, capsys):
    write_words()
    write_records(*[GOOD | {"id": 1}] * 3, *[{"prompt": "to"}] * 12)
    said = []
    for _ in range(2):
        with Trainer(tiny(CHAT, {"data.bad_records": "skip"})) as trainer:
            assert "3 conversations, 12 skipped as bad" in trainer.summary
        said.append(capsys.readouterr().err)
        forbid_tokenizing(monkeypatch)
    assert said[0] == said[1]
    assert said[0].count("chat.jsonl: unused fields: 'id'\n") == 1
    assert "skipped 12 bad records, of which the first 10 are:\n  chat.jsonl:4: " in said[0]
    assert len(list(Path(os.environ["XDG_CACHE_HOME"], "sennit/chats").iterdir())) == 1


def test_the_key_has_all_that_decides_the_tokens(monkeypatch):
    monkeypatch.setattr(ChatCache, "_open", lambda *_: True)
    write_words()
    write_records(GOOD)
    keys = [cache_of().load(), cache_of({"data.shuffle": False, "run.seed": 5}).load()]
    assert keys.pop() == keys[0]
    for key, value in (("seq_len", 9), ("overlong", "drop"), ("bad_records", "skip")):
        keys.append(cache_of({f"data.{key}": value}).load())
    before = Path("chat.jsonl").stat()
    write_records({"prompt": "be", "completion": "to"})
    os.utime("chat.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    keys.append(cache_of().load())
    write_words(TEMPLATE + " ")
    keys.append(cache_of().load())
    monkeypatch.setattr("sennit.data.chat_cache.version", lambda _: "next")
    keys.append(cache_of().load())
    assert len({key for [key] in keys}) == 7


def test_jobs_that_race_or_die_leave_one_whole_file():
    write_many()
    Path("cache").mkdir()
    for name in ("killed", "live"):
        Path(f"cache/{name}.chats-draft").write_text("half")
    os.utime("cache/killed.chats-draft", (0, 0))
    with ThreadPoolExecutor() as pool:
        [key], same = pool.map(ChatCache.load, [cache_of(), cache_of()])
    assert [key] == same
    assert names() == [f"{key}.chats", "live.chats-draft"]
    file = Path(f"cache/{key}.chats")
    whole = file.read_bytes()
    file.write_bytes(whole[:-8])
    cache_of().load()
    assert file.read_bytes() == whole


def test_records_that_change_meanwhile_are_not_kept(monkeypatch):
    write_many()
    monkeypatch.setattr(ChatReader, "warnings", lambda _: write_records(GOOD))
    with pytest.raises(Error, match="chat.jsonl changed while"):
        cache_of().load()
    assert names() == []


def test_a_rank_that_finds_the_key_reads_no_record():
    write_many()
    keys, told, elsewhere = cache_of().load(), cache_of(), cache_of({"data.cache": "own"})
    elsewhere.adopt(keys)
    assert Path(f"own/{keys[0]}.chats").exists()
    Path("chat.jsonl").unlink()
    told.adopt(keys)
    assert list(told.files) == ["chat.jsonl"]


def test_one_rank_tokenizes_and_warns():
    write_words()
    write_records(*[GOOD | {"id": 1}] * 40)
    # Each process that renders says whose it is.
    Path("sitecustomize.py").write_text(
        "import os, sys\nif 'sennit.data.render_worker' in sys.orig_argv:\n"
        f"    open('starts', 'a').write(os.environ['{RANK_VARIABLE}'])\n"
    )
    config = write_config(CHAT, {"train.steps": 1})
    done = run_sennit("train", config, ranks=2, env={"PYTHONPATH": str(Path.cwd())})
    assert set(Path("starts").read_text()) == {"0"}
    assert done.stderr.count("unused fields") == 1


def test_a_folder_that_cannot_be_written(monkeypatch, capsys):
    write_many()
    with pytest.raises(Refusal, match="cannot write to data.cache, chat.jsonl/x: Not a directory"):
        cache_of({"data.cache": "chat.jsonl/x"}).load()
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("chat.jsonl").absolute()))
    assert main(["batch", write_config(CHAT), "--step", "1"]) == 0
    assert "every start has to tokenize chat.jsonl" in capsys.readouterr().err


def test_memory_does_not_grow_with_the_records(monkeypatch):
    monkeypatch.setattr("sennit.data.chat._BATCH_RECORDS", 20)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(1))
    write_words(template=None)
    peaks = []
    for count in (300, 3000):
        write_records(*[{"prompt": "to " * 50, "completion": "be"}] * count)
        cache = cache_of({"data.seq_len": 64})
        tracemalloc.start()
        cache.load()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 50 * 2700  # less than a byte for each token


def test_skipping_keeps_the_rest_in_order_and_hides_no_wrong_setting():
    write_many(600)
    expected, lines = read(), Path("chat.jsonl").read_text().splitlines()
    bad = [
        "{",
        '{"messages": 1}',
        '{"prompt": [{"role": "tool", "content": ""}], "completion": ""}',
    ]
    Path("chat.jsonl").write_text("\n".join([*lines[:300], *bad, *lines[300:]]))
    assert read(bad_records="skip") == expected
    with pytest.raises(Refusal, match="^chat.jsonl:301: invalid JSON.*data.bad_records=skip"):
        read()
    with pytest.raises(Refusal, match="^chat.jsonl:1: .*data.overlong"):
        read(3, bad_records="skip")
    write_records({"prompt": "to"})
    with pytest.raises(Refusal, match="no records that can be used; skipped 1 bad record:\n.*:1: "):
        read(bad_records="skip")


def when_asked(program):
    return "{% if 'w9' in messages[0].content %}" + program + "{% endif %}" + TEMPLATE


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% break %}", "is invalid: 'break' outside loop"),
        ("{{ 9 ** (9 ** 99) }}", "words: the chat template has not finished after 0.5 s"),
        (
            when_asked(
                "{% for a in range(99999) %}{% for b in range(99999) %}" + "{% endfor %}" * 2
            ),
            "^chat.jsonl:2: the chat template has not finished",
        ),
        (when_asked("{{ messages[0].content.center(2 ** 32) }}"), "^chat.jsonl:2: .* 1 GiB"),
        (when_asked("{{ messages[0].content.center(2 ** 25) }}"), "^chat.jsonl:2: .* 32 Mi"),
    ],
    ids=range(5),
)
def test_a_template_beyond_the_limits_is_refused_and_not_skipped(template, cause, monkeypatch):
    monkeypatch.setattr("sennit.data.renderer._MOST_SECONDS", 0.5 if "finished" in cause else 60)
    write_words(template)
    write_records(GOOD, {"messages": turns("w9", "be")})
    with pytest.raises(Refusal, match=cause):
        read(bad_records="skip")


def test_a_record_beyond_the_limit_is_refused():
    write_words()
    write_records(GOOD, {"prompt": "to " * 6_000_000, "completion": "be"})
    with pytest.raises(Refusal, match="^chat.jsonl:2: the record has over 16 Mi characters"):
        read()
