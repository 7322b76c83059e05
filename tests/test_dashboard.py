"""The dashboard in a real browser."""

import os
import re
import shutil
import socket
import sys
import time

import pytest
from browser import BROWSER, add, add_event, add_steps, chromium, made_up, serving
from helpers import NEXA, ROOT, log, printed, start, wait_until
from playwright.sync_api import expect

from nexa_ds import InputError, Interrupted, Trainer
from nexa_ds.cli import main
from nexa_ds.files import exclusive
from nexa_ds.telemetry import tail
from nexa_ds.telemetry.charts import _Dashboard
from nexa_ds.telemetry.logs import rewind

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
        job = start(sys.executable, ROOT / "tests/inject.py", *job, out, env={"FAULT": "hang 13"})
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
        expect(page.locator("#overlays h2").nth(2)).to_have_text("Benchmark: quiz")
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
    dashboard = _Dashboard([out])
    dashboard.content()
    monkeypatch.setattr(tail, "_parsed", lambda *line, parse=tail._parsed: parsed.append(line) or parse(*line))
    for last in range(5003, 5030, 3):
        add_steps(out, range(last - 2, last + 1), 16)
        line = dashboard.content()["charts"][0]["data"][0]
        assert line["x"][-1] == last and line["y"][line["x"].index(777)] == 20
    assert len(parsed) < 80
    rewind(out, 700)
    add_steps(out, range(701, 6001), 2)
    after, fresh = dashboard.content(), _Dashboard([out]).content()
    assert after["charts"] == fresh["charts"] and after["runs"][0]["charts"] == fresh["runs"][0]["charts"]
    assert max(after["charts"][0]["data"][0]["y"]) < 20
