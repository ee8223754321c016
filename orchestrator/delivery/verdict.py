"""The verdict on the delivered file, and the sentence that explains it."""

from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.delivery.ranking import TimedFile
from ghostgraft.orchestrator.delivery.veto import TestedFile
from ghostgraft.orchestrator.storage.delivery import Verdict


def decide_verdict(
    file: TimedFile, tested: TestedFile, config: SearchConfig, *, is_chosen: bool, is_baseline: bool
) -> tuple[Verdict, str]:
    """Return the verdict and its reason. It is the test split's, unless the file also violates another rule.

    Args:
        file: The delivered file.
        tested: Its result on the test split.
        config: Supplies the limits.
        is_chosen: Whether the user chose it. Only then can the verdict be `fail`.
        is_baseline: Whether it is the file that the others were compared with.
    """
    if violation := tested.judgement.violation:
        return "fail", f"On the test split: {violation.reason}."
    if violation := file.find_violated_limit(config):
        if is_chosen:
            return "fail", f"The chosen model exceeds a limit: {violation.reason}."
        return "inconclusive", f"No model meets every limit, and the delivered one exceeds one: {violation.reason}."
    if violation := file.checked.rejection:
        return "inconclusive", f"The test split does not veto it, but on the validation split: {violation.reason}."
    if is_baseline:
        return "pass", "No other model was accepted, so the baseline is delivered unchanged."
    low, high = (100 * bound for bound in tested.result.interval)
    change = f"Test mAP50-95 changes by {100 * tested.result.difference:+.2f} points (95%: {low:+.2f} to {high:+.2f})"
    if tested.judgement.verdict == "pass":
        return "pass", f"{change}, which is within max_drop={config.max_drop:g}."
    image_count = tested.result.images
    return "inconclusive", f"{change}: {image_count:,} images cannot show it to be within max_drop={config.max_drop:g}."
