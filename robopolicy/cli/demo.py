"""`robopolicy demo`: every other command, in the order a user would run them."""

import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Group
from rich.table import Table

from robopolicy.cli.arguments import PathArgument, require_positive
from robopolicy.cli.collect import collect
from robopolicy.cli.deploy import Deployed, deploy
from robopolicy.cli.evaluate import Evaluation, evaluate
from robopolicy.cli.export import Exported, export_bundle
from robopolicy.cli.policies import load
from robopolicy.cli.refine import refine
from robopolicy.cli.train import train
from robopolicy.evaluation.recording import film
from robopolicy.evaluation.report import Report, starts_to_show, write_report
from robopolicy.files import require_unused
from robopolicy.policy.compute import return_freed_memory
from robopolicy.progress import note
from robopolicy.seeds import Purpose, episode_seeds, require_seed
from robopolicy.training.tracking import read_log
from robopolicy_sims import make_task

_TASK = "so101-pick-place"


class Demo(msgspec.Struct):
    evaluation: Evaluation
    export: Exported
    deploy: Deployed
    seconds: dict[str, float]  # by stage
    report: str

    def __rich__(self) -> Group:
        table = Table("", "Success", "95% interval", box=None)
        for label, result in zip(("Cloned", "Refined, int8"), self.evaluation.policies, strict=True):
            low, high = result.interval
            table.add_row(
                label, f"{result.rate:.1%} ({result.successes}/{result.episodes})", f"{low:.1%} to {high:.1%}"
            )
        return Group(
            table,
            f"Paired p = {self.evaluation.comparisons[0].p_value:.2g}. "
            f"Bundle: {self.export.bytes / 1e6:.2f} MB, {self.export.latency_ms:.2f} ms a chunk.",
            f"In real time: {self.deploy.successes} of {self.deploy.episodes} episodes succeeded.",
            f"Took {sum(self.seconds.values()):.0f} s. Report: {self.report}",
        )


def demo(
    *,
    out: PathArgument = "runs/demo",
    seed: int = 0,
    demonstrations: int = 30,
    steps: int | None = None,
    env_steps: int | None = None,
    episodes: int = 500,
) -> Demo:
    """Teach a simulated SO-101 to pick and place from its cameras: record, clone, refine, export, evaluate and run.

    Args:
        out: a new folder for data/, bc/, refined/, bundle/ and report.html.
        seed: sets the demonstrations, the training and the starts of the evaluation.
        demonstrations: how many to record.
        steps: gradient steps of cloning; the `flow` recipe's by default.
        env_steps: control steps of RL; the method's by default.
        episodes: unseen starts on which the cloned policy and the bundle are compared.
    """
    require_positive(demonstrations=demonstrations, steps=steps, env_steps=env_steps, episodes=episodes)
    require_seed(seed)
    folder = Path(out)
    require_unused(folder, "Choose another folder with --out.")
    data, cloned, refined, bundle = (folder / name for name in ("data", "bc", "refined", "bundle"))
    seconds: dict[str, float] = {}
    started = time.monotonic()

    def finished(stage: str) -> None:
        return_freed_memory()
        seconds[stage] = time.monotonic() - started - sum(seconds.values())

    collect(_TASK, out=data, episodes=demonstrations, seed=seed)
    finished("Recording")
    train("flow", data=[data], out=cloned, seed=seed, **_given(steps=steps))
    finished("Cloning")
    more = _given(env_steps=env_steps)
    refinement = refine(cloned, task=_TASK, out=refined, seed=seed, check_episodes=min(episodes, 256), **more)
    note(refinement.__rich__())
    finished("Refining")
    exported = export_bundle(refined, out=bundle, precision="int8")
    finished("Exporting")
    evaluation = evaluate([cloned, bundle], task=_TASK, episodes=episodes, seed=seed)
    finished("Evaluating")
    with tempfile.TemporaryDirectory() as scratch:  # The usual socket may be a real arm's.
        deployed = deploy(bundle, robot="sim", task=_TASK, episodes=2, socket=Path(scratch, "ctl"), seed=seed)
    finished("Running in real time")

    before, after = evaluation.policies
    shown = starts_to_show(before, after)
    starts, task = episode_seeds(Purpose.REPORT, seed, episodes)[shown], make_task(_TASK, 1)
    clips = zip(film(task, load(cloned), starts), film(task, load(bundle), starts), strict=True)
    flags = _given(seed=seed, demonstrations=demonstrations, steps=steps, env_steps=env_steps, episodes=episodes)
    report = Report(
        title=task.instruction,
        setting=f"A simulated SO-101, with two cameras and its joints. Cloned from {demonstrations} scripted "
        f"demonstrations, then refined for {refinement.env_steps:,} control steps.",
        before=msgspec.structs.replace(before, name="Cloned"),
        after=msgspec.structs.replace(after, name="Refined, int8"),
        log=read_log(refined),
        clips=dict(zip(shown, clips, strict=True)),
        facts={
            "Bundle size": f"{exported.bytes / 1e6:.2f} MB",
            "Latency for one chunk": f"{exported.latency_ms:.2f} ms",
            "Weights in int8": f"{exported.int8_share:.0%}",
            "Successes in real time": f"{deployed.successes} of {deployed.episodes}",
        },
        seconds=seconds,
        command="robopolicy demo" + "".join(f" --{name.replace('_', '-')} {value}" for name, value in flags.items()),
    )
    write_report(report, folder / "report.html")
    finished("Reporting")
    return Demo(evaluation, exported, deployed, seconds, str(folder / "report.html"))


def _given(**settings: int | None) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}
