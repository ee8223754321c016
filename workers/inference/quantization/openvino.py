"""INT8 OpenVINO models, made with NNCF."""

import contextlib
import io
import logging
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ghostgraft.environment import override_environment


def quantize_openvino(model: Any, batches: Iterable[np.ndarray], float_nodes: Collection[str]) -> Any:
    """Return an `openvino.Model` in INT8.

    Args:
        model: An fp32 `openvino.Model` that was read from an ONNX graph.
        batches: Inputs of `model`, on which the activations' ranges are measured.
        float_nodes: The names of the ONNX nodes that stay in float.
    """
    with override_environment(NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1"):  # it sends telemetry otherwise
        import nncf
        from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    nncf.set_log_level(logging.ERROR)
    # OpenVINO splits a convolution from its bias, and names the first operation NODE/WithoutBiases.
    float_names = set(float_nodes)
    ignored_names = [
        name for op in model.get_ops() if (name := op.friendly_name).removesuffix("/WithoutBiases") in float_names
    ]
    inputs = list(batches)
    parameters = nncf.AdvancedQuantizationParameters(
        # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights would saturate.
        overflow_fix=nncf.OverflowFix.ENABLE,
        disable_bias_correction=True,
        # The default is the mean of the images' extremes, which clips the activations of rare objects.
        activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
    )
    with contextlib.redirect_stdout(io.StringIO()):  # progress bars
        return nncf.quantize(
            model,
            nncf.Dataset(inputs),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(inputs),
            ignored_scope=nncf.Scope(names=ignored_names, validate=False),
            advanced_parameters=parameters,
        )
