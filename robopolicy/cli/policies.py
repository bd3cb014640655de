"""Turns whatever a user gives as POLICY into a policy."""

from pathlib import Path
from typing import TYPE_CHECKING

from robopolicy.contracts import Policy
from robopolicy.errors import UserError

if TYPE_CHECKING:
    from robopolicy.policy.base import SteerablePolicy


def load(policy: Path | str, task: str | None = None) -> Policy:
    """Load a run, a bundle, or with `task` its scripted "expert". Only a run imports torch."""
    folder = Path(policy)
    if policy == "expert":
        from robopolicy_sims import make_expert

        if task is None:
            raise UserError("The expert is a task's own script, so it needs --task.")
        return make_expert(task)
    if (folder / "manifest.json").is_file():
        from robopolicy.bundle import Bundle

        return Bundle(folder)
    return load_run(folder, "")


def load_run(policy: Path | str, purpose: str) -> "SteerablePolicy":
    """Load a run, for a `purpose` such as "Refining" that needs the policy's insides."""
    folder = Path(policy)
    if (folder / "policy.json").is_file():
        from robopolicy.policy.saving import load_policy

        return load_policy(folder)
    if policy == "expert" or (folder / "manifest.json").is_file():
        raise UserError(f"{purpose} needs a run, as `train` or `refine` writes it, and {policy} is not one.")
    if (folder / "run.json").is_file():
        raise UserError(f"The run in {folder} has not finished. Repeat its command with --resume.")
    found = (
        "holds no policy.json or manifest.json"
        if folder.is_dir()
        else "is a file"
        if folder.exists()
        else "does not exist"
    )
    raise UserError(f"{folder} {found}. A policy is a folder that `train`, `refine` or `export` wrote, or 'expert'.")
