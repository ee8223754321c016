from copy import deepcopy

import pytest
import torch

from ghostgraft import SearchError
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.inference.export import serialize_pt


def test_pt_file_that_differs_from_the_model_is_rejected(teacher):
    changed = deepcopy(teacher)
    changed.model[3].act = torch.nn.ReLU()  # not in its YAML
    with pytest.raises(SearchError, match="differs from the searched one"):
        serialize_pt(changed, 64, {})


def test_model_that_fp16_would_change_is_written_in_fp32(teacher, tmp_path):
    model = deepcopy(teacher)
    model.model[3].conv.weight.data.mul_(1e-7)  # underflows in fp16
    model.model[3].bn.running_mean.mul_(1e-7)
    model.model[3].bn.weight.data.mul_(1e7)
    path = tmp_path / "model.pt"
    path.write_bytes(serialize_pt(model, 64, {}))
    assert torch.equal(load_model(str(path)).model.model[3].conv.weight, model.model[3].conv.weight)
