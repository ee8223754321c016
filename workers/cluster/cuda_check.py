"""Checks that torch can use the GPUs that Ray offers. Ray counts them through NVML, which needs no CUDA."""

import re
import warnings

CPU_FALLBACK_ADVICE = "To train on CPUs instead, give --gpus-per-trial 0."


def find_cuda_problem() -> str | None:
    """Return why torch cannot compute on every GPU that this process sees, or None if it can."""
    import torch

    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA."
    requirement = f"torch {torch.__version__} needs an NVIDIA driver for CUDA {torch.version.cuda}"
    try:
        with warnings.catch_warnings(action="ignore"):  # torch also warns of what is returned below
            torch.cuda.init()
    except RuntimeError as error:
        return f"{requirement}. {str(error).splitlines()[0]}"
    min_capability = min(divmod(int(code), 10) for code in re.findall(r"\d+", " ".join(torch.cuda.get_arch_list())))
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if (major, minor) < min_capability:
            return (
                f"{torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and "
                f"torch {torch.__version__} needs {min_capability[0]}.{min_capability[1]} or later."
            )
    return None


def describe_unusable_gpu(host: str, problem: str) -> str:
    """Return the error message for a `problem` from `find_cuda_problem` on the machine `host`."""
    return f"The GPU on {host} cannot be used: {problem.rstrip('.')}. {CPU_FALLBACK_ADVICE}"
