"""The dashboard in a real browser."""

import math
import os
import random
import re
import shutil
import socket
import sys
import time
from itertools import combinations
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from browser import BROWSER, add, add_event, add_record, add_steps, chromium, made_up, serving
from helpers import NEXA, ROOT, log, printed, start, wait_until
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from nexa_ds import InputError, Interrupted, Trainer
from nexa_ds.cli import main
from nexa_ds.dashboard import server as dashboard
from nexa_ds.dashboard import tail
from nexa_ds.dashboard.charts import Dashboard
from nexa_ds.dashboard.expert_view import routing_page
from nexa_ds.dashboard.labels import run_names, shortened
from nexa_ds.inference.expert_trace import RoutingTrace, _Trace
from nexa_ds.storage.locks import exclusive
from nexa_ds.telemetry.logs import START_ERROR, rewind

pytestmark = pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="needs Chromium")
MARKUP = "<img src=x onerror=document.title='ran'></script><b>x"
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    with chromium() as browser:
        page, errors = browser.new_page(viewport={"width": 1400, "height": 900}), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def shows(page, state, reason=""):
    page.evaluate("async () => { content = await (await fetch('content.json')).json(); render(); }")
    expect(page.locator(".state")).to_have_text(state)
    assert reason in page.inner_text(".run")
    assert ("time left" in page.inner_text(".run")) == ("fine" in page.inner_text("#health")) == (state == "training")


def first_plot(page, expression):
    return page.evaluate(f"(plot => {expression})(document.querySelector('.js-plotly-plot'))")


def saved(page, file, *runs, width=1400):
    with pytest.raises(SystemExit, match="0"):
        main(["dashboard", *map(str, runs), "--html", str(file)])
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(file.as_uri())


def broken(page, selector, pattern):
    """The matches of `pattern` in these elements' text that lie on more than one line."""
    return page.evaluate(
        """([selector, pattern]) => [...document.querySelectorAll(selector)].flatMap(root => {
            const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), found = [];
            while (walker.nextNode()) for (const match of walker.currentNode.data.matchAll(RegExp(pattern, "g"))) {
                const range = new Range();
                range.setStart(walker.currentNode, match.index);
                range.setEnd(walker.currentNode, match.index + match[0].length);
                if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) found.push(match[0]);
            }
            return found;
        })""",
        [selector, pattern],
    )


@pytest.mark.slow
def test_each_state_of_a_real_run(page, config, corpus, job, tmp_path):
    out = tmp_path / "run"
    with serving(out) as address:
        page.goto(address)
        shows(page, "queued", "no step yet")
        with pytest.raises(InputError):
            Trainer(config, tmp_path / "mistyped", out)
        shows(page, "failed", "mistyped")
        with Trainer(config, corpus, out) as trainer:
            shows(page, "starting")
            trainer.train_step(), trainer.train_step()
            shows(page, "training", "2 of 20")
            trainer.request_stop()
            with pytest.raises(Interrupted):
                trainer.train_step()
        shows(page, "stopped", "Stopped by a signal")
        with pytest.raises(ZeroDivisionError):
            Trainer(config, corpus, out, evaluations={"own": lambda score: 1 / 0}).train()
        shows(page, "failed", "ZeroDivisionError")
        with Trainer(config, corpus, out) as trainer:
            trainer.train_step()
        shows(page, "stopped", "closed, and saved at step 11")
        job = start(sys.executable, ROOT / "tests/support/inject.py", *job, out, env={"FAULT": "hang 13"})
        wait_until(lambda: len(log(out)) > 11 or job.poll() is not None)
        job.kill()
        job.wait()
        shows(page, "stopped", "It was killed")
        Trainer(config, corpus, out).train()
        shows(page, "finished", "20 of 20")
        assert re.search(r"last step \d+ s ago", page.inner_text(".age"))


def test_a_silent_job_and_one_on_another_node(page, tmp_path):
    out, long_ago = made_up(tmp_path / "run", 20), time.time() - 7300
    (out / "events.jsonl").write_text(f'{{"time": {long_ago - 9}, "step": 0, "kind": "start", "message": ""}}\n')
    (out / ".lock").write_text(f"process 1 on not-{socket.gethostname()}\n")
    with serving(out) as address:
        page.goto(address)
        shows(page, "training")
        with exclusive(out):
            for age, name in enumerate(("metrics.jsonl", ".lock")):
                os.utime(out / name, (long_ago - 20 * age,) * 2)
            shows(page, "stalled", "last step 2 hours ago")
        shows(page, "stopped", "The job is gone")
        add_event(out, "hang", "rank 3 on node7 hung")
        add_event(out, "failed", "lost contact with another rank")
        shows(page, "failed", "rank 3 on node7 hung")
        (out / "config.json").unlink()
        add(out, "evals", [log(out, "evals")[-1] | {"step": 21, "val_loss": None}])
        shows(page, "failed", "config.json is missing")
        assert re.search(r"validation loss, step 21\s+not finite", page.inner_text(".figures"))
        page.clock.install()
        page.route("**/content.json", lambda route: None)  # a frozen server
        page.reload()
        page.clock.fast_forward(11_000)
        expect(page.locator("#stale")).to_contain_text("does not answer")


def test_runs_are_compared_and_updates_keep_zoom_and_selection(page, tmp_path):
    one = made_up(tmp_path / "a/run", 20_000, spike=12_345)
    other = made_up(tmp_path / "b/run", 100, settings=["nexa.optimizer.lr=0.001"])
    with serving(one, other) as address:
        page.goto(address)
        expect(page.locator("#differences tr")).to_have_text(
            ["a/runb/run", "nexa.steps20000100", "nexa.optimizer.lr0.0040.001"]
        )
        expect(page.locator("#overlays h2").nth(3)).to_have_text("Benchmark: quiz")
        assert first_plot(page, "plot.data.map(line => [line.name, line.x.at(-1)])") == [
            ["a/run", 20_000],
            ["b/run", 100],
        ]
        page.click("button:text-is('time')")
        assert first_plot(page, "plot.data[1].x.at(-1)") == pytest.approx(50 / 3600, rel=1e-4)
        page.click("button:text-is('tokens')")
        assert first_plot(page, "plot.data[1].x.at(-1)") == 409_600
        box = page.locator(".nsewdrag").first.bounding_box()
        page.mouse.move(box["x"] + 50, box["y"] + 20)
        page.mouse.down()
        page.mouse.move(box["x"] + 200, box["y"] + 120, steps=3)
        page.mouse.up()
        page.evaluate("getSelection().selectAllChildren(document.querySelector('#events p'))")
        zoom = first_plot(page, "plot.layout.xaxis.range")
        add_steps(one, range(20_001, 21_000))
        add_event(one, "checkpoint", "Saved step 20999")
        expect(page.locator("#events p").first).to_have_text("Saved step 20999")
        assert first_plot(page, "[plot.data[0].x.at(-1), Math.max(...plot.data[0].y)]") == [20_999 * 4096, 20]
        assert first_plot(page, "plot.layout.xaxis.range") == zoom and zoom[1] < 6e7
        assert page.evaluate("String(getSelection())") == "model     2.3M parameters"
    expect(page.locator("#stale")).to_contain_text("does not answer")


def test_a_saved_page_of_16_domains_on_a_phone(page, tmp_path):
    out = made_up(tmp_path / "run", 100, domains=16)
    (out / "evals.jsonl").write_text((out / "evals.jsonl").read_text().replace("subject 0", MARKUP))
    add_event(out, "done", "Finished. " + "x" * 300)
    with pytest.raises(SystemExit, match="0"):
        main(["dashboard", str(out), "--html", str(tmp_path / "page.html")])
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator("#status")).to_contain_text("Saved on")
    losses = log(out, "evals")[-1]["val_loss_by_domain"]
    assert page.locator("#domains td:first-child").all_inner_texts() == sorted(losses, key=losses.get, reverse=True)
    labels = page.locator("section:has(h2:text('Domain by expert')) .yaxislayer-above .ytick text").all_text_contents()
    assert len(labels) == 16 and "subject 15" in labels
    assert page.evaluate("document.documentElement.scrollWidth") == 390 and not page.locator("img").count()
    assert page.evaluate("(node => node.scrollWidth <= node.clientWidth)(byId('events'))")
    assert first_plot(page, "plot.layout.dragmode") is False


def test_the_command_serves_a_real_run(page, expert_parallel, tmp_path):
    out = shutil.copytree(expert_parallel, tmp_path / "run")
    server = start(*NEXA, "dashboard", out, "--port", 0)
    try:
        wait_until(lambda: "Serving" in printed(server))
        page.goto(printed(server).split()[1])
        expect(page.locator(".js-plotly-plot")).to_have_count(10)
        assert page.inner_text(".state") == "finished" and page.locator("#domains tr").count() == 4
    finally:
        server.kill()
        server.wait()


def test_a_poll_reads_only_new_lines_and_follows_a_resume(tmp_path, monkeypatch):
    out, parsed = made_up(tmp_path / "run", 5000, ranks=16, spike=777), []
    follower = Dashboard([out])
    follower.content()
    monkeypatch.setattr(tail, "parsed_line", lambda *line, parse=tail.parsed_line: parsed.append(line) or parse(*line))
    for last in range(5003, 5030, 3):
        add_steps(out, range(last - 2, last + 1), 16)
        line = follower.content()["charts"][0]["data"][0]
        assert line["x"][-1] == last and line["y"][line["x"].index(777)] == 20
    assert len(parsed) < 80
    rewind(out, 700)
    add_steps(out, range(701, 6001), 2)
    after, fresh = follower.content(), Dashboard([out]).content()
    assert after["charts"] == fresh["charts"] and after["runs"][0]["charts"] == fresh["runs"][0]["charts"]
    assert max(after["charts"][0]["data"][0]["y"]) < 20


def test_an_open_tab_follows_a_restart_with_fewer_runs(page, tmp_path):
    one, two, new = (made_up(tmp_path / name, steps) for name, steps in (("one", 20), ("two", 30), ("new", 50)))
    with serving(one, two) as address:
        page.goto(address)
        page.click("button:text-is('two')")
    with serving(new, port=urlsplit(address).port):
        expect(page.locator(".run h2 span").first).to_have_text("new")
        assert first_plot(page, "plot.data.map(line => line.x.at(-1))") == [50, 50]
        add_steps(new, range(51, 61))
        page.wait_for_function("document.querySelector('.js-plotly-plot').data[0].x.at(-1) === 60")


def test_bits_per_byte_leads_where_tokenizers_differ(page, tmp_path):
    runs = [made_up(tmp_path / name, 20) for name in "abc"]
    for run, tokenizer in zip(runs, "xxy", strict=True):
        add_record(run, tokenizer * 16)
    assert Dashboard(runs[:2]).content()["charts"][0]["title"] == "Loss"
    saved(page, tmp_path / "page.html", *runs)
    assert page.locator("#overlays h2").all_inner_texts()[:3] == ["Bits per byte", "Loss", "Validation loss"]
    why, *warnings = page.locator("#overlays .note").all_inner_texts()
    assert "different tokenizers" in why and [text[:14] for text in warnings] == ["Not comparable"] * 2
    assert page.locator(".figures span").all_inner_texts()[:3] == ["step", "bits per byte", "loss"]


def test_a_setting_that_changed_on_a_resume_shows_each_value(config, corpus, reference, tmp_path):
    Trainer(config, corpus, tmp_path, overrides={"nexa.optimizer.lr": 0.0005}, stop_after=2).train()
    Trainer(config, corpus, tmp_path, allow_changes=True, stop_after=3).train()
    expected = [["nexa.optimizer.lr", "0.0005, then 0.003 from step 3", "0.003"]]
    assert Dashboard([tmp_path, reference]).content()["differences"] == expected
    old, other = (made_up(tmp_path / name, 300) for name in ("without-a-lineage", "other"))
    add_event(old, "change", "Going on with changes: nexa.optimizer.lr: was 0.0005, is 0.004", 248)
    assert Dashboard([old, other]).content()["differences"][0][1:] == ["0.0005, then 0.004 from step 249", "0.004"]


def test_a_folder_with_only_a_start_error_has_failed(page, tmp_path):
    out, message = tmp_path / "run", "nexa.stepz is not a setting. Did you mean nexa.steps?"
    with serving(out) as address:
        page.goto(address)
        shows(page, "queued")
        (out / START_ERROR).parent.mkdir(parents=True)
        (out / START_ERROR).write_text(message)
        shows(page, "failed", message)
        with exclusive(out):  # the mended command
            shows(page, "starting")
    (out / ".lock").unlink()
    saved(page, tmp_path / "page.html", out)
    assert page.inner_text(".state") == "failed" and message in page.inner_text(".run")


def test_step_0_shows_before_any_step_and_stays_at_the_origin(page, tmp_path):
    out = made_up(tmp_path / "run", 20)
    first, *later = log(out, "evals")
    for name in ("metrics", "evals", "ranks"):
        (out / f"{name}.jsonl").unlink()
    add(out, "evals", [first | {"step": 0, "val_loss": 4.5}])
    saved(page, tmp_path / "page.html", out)
    assert re.search(r"validation loss, step 0\s+4.500", page.inner_text(".figures"))
    assert not page.locator(".run .bad").count() and first_plot(page, "plot.data[1].x") == [0]
    add_steps(out, range(1, 21))
    add(out, "evals", later)
    content = Dashboard([out]).content()
    assert content["charts"][0]["data"][1]["axes"]["tokens"][:2] == [0, 4 * 4096]
    assert ("validation loss, step 0", "4.500") in content["runs"][0]["headline"]


@pytest.mark.parametrize("peak", [40, 1e12])
def test_long_names_are_told_apart_and_a_diverged_run_flattens_no_other(page, tmp_path, peak):
    runs = [made_up(tmp_path / f"science-mini-upcycled-lr{lr}-warmup200-seed1-final", 50) for lr in (0.001, 0.003, 0.1)]
    assert "type" not in Dashboard(runs).content()["charts"][0]["layout"]["yaxis"]
    add(
        runs[2], "metrics", [log(runs[2])[-1] | {"step": 51 + at, "loss": loss} for at, loss in enumerate((peak, None))]
    )
    saved(page, tmp_path / "page.html", *runs)
    legend = page.locator(".js-plotly-plot").first.locator(".legendtext").all_text_contents()
    assert [re.findall(r"lr[\d.]+", name) for name in legend[:3]] == [["lr0.001"], ["lr0.003"], ["lr0.1"]]
    assert first_plot(page, "plot.layout.yaxis.type") == "log"
    line, area = (page.locator(name).first.bounding_box() for name in (".js-line", ".nsewdrag"))
    assert line["height"] > 0.15 * area["height"]


@given(st.lists(st.text("ab…", max_size=40), max_size=8), st.integers(0, 30), st.sampled_from([16, 32]))
def test_no_two_names_share_a_label(middles, padding, width):
    names = {"x" * padding + middle + "y" * padding for middle in middles}
    assert len(set(shortened(names, width).values())) == len(names)


def test_runs_are_named_by_what_tells_their_folders_apart():
    paths = map(Path, ("/home/ada/runs/a", "/scratch/ada/runs/a", "/scratch/ada/runs/b"))
    assert run_names(list(paths)) == ["home/a", "scratch/a", "b"]


def test_pairs_and_words_stay_whole_on_a_phone(page, tmp_path):
    one = made_up(tmp_path / "chemistry_and_biology_from_scratch", 20, domains=14)
    other = made_up(tmp_path / "chemistry_and_biology_annealed", 20, settings=["nexa.model.moe_intermediate_size=64"])
    add_record(one)
    (one / "evals.jsonl").write_text((one / "evals.jsonl").read_text().replace("subject 1", "electrochemistry_"))
    saved(page, tmp_path / "page.html", one, other, width=390)
    assert not broken(page, "#domains", r"\d+ \(\d+%\)") + broken(page, "table, .run h2, button", "[A-Za-z]+")
    assert page.evaluate("[...document.querySelectorAll('html, .scroll')].every(n => n.scrollWidth <= n.clientWidth)")


def test_the_experts_of_14_domains_on_a_phone(page, tmp_path):
    rng, words = random.Random(0), re.findall(r" ?\S+", "The enzyme binds its substrate and lowers the barrier " * 3)
    domains = [[f"subject {number}"] for number in range(14)] + [[], []]
    trace = _Trace("".join(words), words, [[rng.sample(range(16), 2) for _ in words] for _ in range(2)])
    page.set_viewport_size({"width": 390, "height": 800})
    page.set_content(routing_page(routing := RoutingTrace("run", domains, [trace]), [0, 1]))
    for shares in page.locator("p:has-text('%')").all_inner_texts():
        assert sum(map(int, re.findall(r"(\d+)%", shares))) == 100 and "others" in shares
    named = page.locator(".text").first.locator("small").all_inner_texts()
    assert named == [routing.owner(expert) for experts in trace.experts[0] for expert in experts]
    keys = page.locator("p:has(.key)").first.locator(".key")
    colours = {
        tuple(map(int, re.findall(r"\d+", one))) for one in keys.evaluate_all("all => all.map(n => n.style.background)")
    }
    assert len(colours) == 10 and min(math.dist(*pair) for pair in combinations(colours, 2)) > 45
    assert page.evaluate("document.documentElement.scrollWidth") == 390 and not broken(page, ".key, small", ".+")


def test_beyond_loopback_only_the_printed_address_opens(page, tmp_path, monkeypatch):
    assert all(map(dashboard.is_loopback, ("127.0.0.1", "127.0.1.1", "::1")))
    assert not any(map(dashboard.is_loopback, ("0.0.0.0", "::", "192.0.2.7")))
    monkeypatch.setattr(dashboard, "is_loopback", lambda address: False)  # the server itself stays on loopback
    out = made_up(tmp_path / "run", 20)
    with serving(out) as address:
        root, token = address.split("?token=")
        for path in ("", "content.json", "?token=", "content.json?token=é", f"content.json?token={token[:-1]}"):
            assert page.goto(root + path).status == 403
        page.goto(address)
        expect(page.locator(".figures")).to_contain_text("20 of 20")
    with serving(out, port=urlsplit(address).port) as again:
        assert again != address and len(token) >= 32
        expect(page.locator("#stale")).to_contain_text("its new token")
