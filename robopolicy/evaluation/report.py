"""The report: one self-contained HTML page that compares a policy before and after."""

import base64
from dataclasses import dataclass
from pathlib import Path

import jinja2

from robopolicy.evaluation.recording import Clip
from robopolicy.evaluation.results import Result, compare
from robopolicy.files import atomic_path

# How many starts to film, by whether each policy succeeded. Failures are shown as well as successes.
_SHOWN = {(False, True): 2, (True, True): 1, (True, False): 1, (False, False): 1}


@dataclass(frozen=True)
class Report:
    title: str
    setting: str
    before: Result
    after: Result
    log: list[dict[str, float]]  # the refining run's
    clips: dict[int, tuple[Clip, Clip]]  # before and after, by start
    facts: dict[str, str]
    seconds: dict[str, float]  # by stage
    command: str


def starts_to_show(before: Result, after: Result) -> list[int]:
    """The first starts with each kind of outcome, so that nobody picks the flattering ones."""
    pairs = list(zip(before.outcomes, after.outcomes, strict=True))
    return [
        start for kind, count in _SHOWN.items() for start in [i for i, pair in enumerate(pairs) if pair == kind][:count]
    ]


def write_report(report: Report, path: Path) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    templates.filters["percent"] = "{:.1%}".format
    page = templates.get_template("report.html.jinja").render(
        **vars(report),
        comparison=compare(report.before, report.after),
        checks=[row for row in report.log if "success" in row],
        exploring=[row for row in report.log if "exploring_success" in row],
        last_step=max(1, *(row["step"] for row in report.log)),
    )
    with atomic_path(path) as scratch:
        scratch.write_text(page, "utf-8")
