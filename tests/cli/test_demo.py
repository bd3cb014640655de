import numpy as np

from robopolicy.evaluation.recording import Clip
from robopolicy.evaluation.report import Report, starts_to_show, write_report
from robopolicy.evaluation.results import Result
from robopolicy.video import encode_mp4


def test_a_small_demo_writes_everything_and_its_report_plays_in_a_browser(cli, tmp_path, browser_page):
    small = ["--demonstrations", 2, "--steps", 20, "--env-steps", 1, "--episodes", 4]
    result = cli("demo", "--out", tmp_path / "demo", *small, "--json").json
    assert {path.name for path in (tmp_path / "demo").iterdir()} == {"data", "bc", "refined", "bundle", "report.html"}

    browser_page.goto((tmp_path / "demo" / "report.html").as_uri())
    rows = browser_page.locator("#results tbody tr").all_inner_texts()
    for row, policy in zip(rows, result["evaluation"]["policies"], strict=True):
        assert f"({policy['successes']}/4)" in row
    assert browser_page.locator("#curve circle").count() >= 2
    assert browser_page.locator("video").count() >= 2
    browser_page.wait_for_function("[...document.querySelectorAll('video')].every(video => video.duration > 1)")
    browser_page.set_viewport_size({"width": 360, "height": 700})
    assert browser_page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_report_shows_failures_too_and_keeps_markup_as_text(tmp_path, browser_page):
    markup = "<img src=x onerror='throw 1'>"
    outcomes = [True] * 3 + [False] * 20, [True, True, False] + [True] * 19 + [False]
    before, after = (Result(markup + str(i), sum(o), len(o), (0, 1), o, 0, 1.0) for i, o in enumerate(outcomes))
    assert starts_to_show(before, after) == [3, 4, 0, 2, 22]
    clip = Clip(encode_mp4([np.zeros((16, 16, 3), np.uint8)], 30), True, 1.0)
    log = [{"step": 0, "success": 0.1, "success_low": 0.0, "success_high": 0.2}]
    write_report(
        Report(markup, markup, before, after, log, {0: (clip, clip)}, {markup: markup}, {}, markup), tmp_path / "r.html"
    )
    browser_page.goto((tmp_path / "r.html").as_uri())
    assert browser_page.locator("h1").inner_text() == "Success rose from 13.0% to 91.3%"
    assert browser_page.locator("img").count() == 0 and markup in browser_page.locator("#results").inner_text()
