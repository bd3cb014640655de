"""Our policies take and give robot units, so LeRobot's processors only rename and batch."""

from typing import Any

from lerobot.processor import AddBatchDimensionProcessorStep, RenameObservationsProcessorStep
from lerobot.processor.factory import make_policy_processor_pipelines


def make_robopolicy_pre_post_processors_from_pretrained(preprocessor_overrides: Any, **_: object) -> Any:
    renames = (preprocessor_overrides or {}).get("rename_observations_processor", {}).get("rename_map") or {}
    steps = [RenameObservationsProcessorStep(renames), AddBatchDimensionProcessorStep()]
    return make_policy_processor_pipelines(input_steps=steps, output_steps=[])
