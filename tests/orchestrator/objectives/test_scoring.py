from ghostgraft.orchestrator.objectives.scoring import find_lost_classes
from ghostgraft.orchestrator.storage.records import JobRecord


def test_class_is_lost_by_its_ap_and_not_by_its_recall():
    baseline = JobRecord(name="", plan="", status="completed", class_ap=(0.1, 0.5), class_recall=(0.2, 0.9))
    assert not find_lost_classes(baseline.model_copy(update={"class_recall": (0.03, 0.9)}), baseline)
    assert find_lost_classes(baseline.model_copy(update={"class_ap": (0.04, 0.25)}), baseline) == {0}
