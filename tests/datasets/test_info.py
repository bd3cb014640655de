from dataclasses import replace

import numpy as np
import pytest

import robopolicy

from .arm_data import identity, reach, write


def episodes(count, **fields):
    return [reach(number, camera=False, **fields) for number in range(count)]


def test_trajectory_quality_is_the_normalised_return(tmp_path):
    returns = [replace(one, reward=np.full(20, total / 20)) for one, total in zip(episodes(3), (2, 4, 9), strict=True)]
    root, expert = write(tmp_path / "mixed", returns), write(tmp_path / "expert", returns[2:])
    assert robopolicy.info(root).quality.trajectory_quality == pytest.approx(5 / 9)
    assert robopolicy.info(root, random_return=1, expert_return=9).quality.trajectory_quality == pytest.approx(0.5)
    assert robopolicy.info(expert, random_return=1, expert_return=9).quality.trajectory_quality == pytest.approx(1)


def test_coverage_ignores_copies_and_is_one_for_the_reference(tmp_path):
    some = episodes(12, reward=np.ones(20))
    wide, doubled, narrow = (write(tmp_path / str(len(part)), part) for part in (some, some[::-1] * 2, some[:1]))
    once, twice = robopolicy.info(wide).quality, robopolicy.info(doubled).quality
    assert (once.coverage, once.trajectory_quality) == (twice.coverage, twice.trajectory_quality)
    assert robopolicy.info(wide, reference=wide).quality.coverage.value == 1
    assert robopolicy.info(narrow, reference=wide).quality.coverage.value < 1


def test_noisy_operators_raise_divergence_and_noisy_dynamics_raise_diversity(tmp_path):
    def quality(name, action_noise, motor_noise):
        random, made = np.random.default_rng(0), []
        for episode in episodes(12, frames=60):
            state = episode.state[0]
            for step in range(60):
                episode.state[step] = state
                episode.action[step] = state + 0.04 * ((60, -40, 80) - state) + random.normal(0, action_noise, 3)
                state = episode.action[step] + random.normal(0, motor_noise, 3)
            made.append(episode)
        return robopolicy.info(write(tmp_path / name, made)).quality

    steady, operator, motor = quality("steady", 0, 0), quality("operator", 0.5, 0), quality("motor", 0, 0.5)
    assert operator.action_divergence > 2 * max(steady.action_divergence, motor.action_divergence)
    assert motor.transition_diversity > 2 * max(steady.transition_diversity, operator.transition_diversity)


def test_bad_episodes_are_ranked_first_with_their_reasons(cli, tmp_path):
    some = episodes(14, success=np.ones(20, bool))
    assert cli("data", "info", write(tmp_path / "good", some), "--json").json["drop"] == []
    some[3] = replace(some[3], action=2 * some[3].state - some[3].action)  # Commands the other way.
    some[5] = replace(some[5], success=np.zeros(20, bool))
    some[8].state[2, 0] = np.nan
    root = write(tmp_path / "data", some)
    ranking = cli("data", "info", root, "--json").json["quality"]["ranking"]
    assert {one["episode"]: one["reasons"] for one in ranking[:3]} == {
        3: ["its actions disagree with other episodes'"],
        5: ["it failed"],
        8: ["it holds NaN"],
    }
    assert "--drop 3 5 8" in cli("data", "info", root).out


def test_metadata_alone_is_described(cli, shared_data):
    result = cli("data", "info", shared_data / "lerobot_v30_so101_meta_only", "--json").json
    assert (result["episodes"], result["frames"], result["quality"]) == (50, 22449, None)


def test_one_frame_is_enough(cli, tmp_path):
    root = write(tmp_path / "data", [reach(0, 1)])
    assert cli("data", "info", root, "--html", tmp_path / "page.html").status == 0
    assert "already exists" in cli("data", "info", root, "--html", tmp_path / "page.html").err


PIXEL = """video => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(video, 0, 0, 1, 1);
    return [...context.getImageData(0, 0, 1, 1).data].slice(0, 3);
}"""
SETTLED = "() => { const video = document.querySelector('video'); return video.readyState >= 2 && !video.seeking }"


def test_the_page_plays_video_in_step_with_its_plots(cli, tmp_path, browser_page):
    task = "</script><img src=x onerror=\"document.title='run'\"> & [bold]{{ 7 * 7 }}"
    some = [reach(number, task=task, success=np.full(20, number != 2)) for number in range(4)]
    outcome = cli("data", "info", write(tmp_path / "<b>arm", some), "--html", tmp_path / "page.html", "--episodes", 3)
    assert "[bold]" in outcome.out
    page, requests = browser_page, []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "page.html").as_uri())
    assert [page.inner_text(part) for part in ("h1", "#title", "#task")] == ["<b>arm", "Episode 2", task]
    assert (page.locator("img").count(), page.locator("circle").count(), page.locator("figure").count()) == (0, 4, 3)

    second, last = (page.locator("tbody tr").nth(row).get_attribute("data-episode") for row in (1, 3))
    page.locator(f"circle[data-episode='{second}']").click()
    page.locator("#frame").fill("13")
    page.wait_for_function(SETTLED)
    assert identity(np.array(page.locator("video").evaluate(PIXEL))) == (int(second), 13)
    shown = float(page.locator("figcaption .state").first.inner_text())
    assert shown == pytest.approx(some[int(second)].state[13, 0], abs=0.06)

    page.click("#play")
    page.wait_for_function("() => document.querySelector('#clock').textContent.startsWith('frame 19')")
    page.wait_for_function(SETTLED)
    assert identity(np.array(page.locator("video").evaluate(PIXEL))) == (int(second), 19)

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.locator(f"tr[data-episode='{last}']").click()
    assert "--episodes" in page.inner_text("#about")
    assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "page.html").as_uri()]
