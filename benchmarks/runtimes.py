"""Time a search's teacher and delivered model in both CPU runtimes and precisions, in one alternation with NMS.

    python benchmarks/runtimes.py RUN

Each row is compared with the teacher's fastest file in its runtime. The test difference is from the teacher in fp32.
"""

from itertools import product
from pathlib import Path

import torch
from common import create_parser, format_map_difference, print_records

from ghostgraft.orchestrator.inference.models import find_model, restore_model
from ghostgraft.orchestrator.launch.preparation import reload_workload
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.workers.inference.evaluation import evaluate_network
from ghostgraft.workers.inference.file_builder import CALIBRATION_IMAGE_COUNT, FileSpec, build_file
from ghostgraft.workers.inference.file_detector import FileDetector
from ghostgraft.workers.inference.frames import sample_images
from ghostgraft.workers.inference.latency import measure_latencies
from ghostgraft.workers.inference.runtimes.registry import create_default_runtime
from ghostgraft.workers.inference.timers import create_timers
from ghostgraft.workers.inference.workload import FRAME_COUNT, Workload
from ghostgraft.workers.tasks.accuracy_comparison import compare_accuracy
from ghostgraft.workers.tasks.registry import get_task

REPETITION_COUNT = 20


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", type=Path)
    run = open_run(parser.parse_args().run)
    config = run.manifest.config
    torch.set_num_threads(1)
    splits = reload_workload(run.manifest, config.data, ()).splits
    frames = torch.from_numpy(sample_images(splits.val, FRAME_COUNT).pixels[:])
    calibration_pixels = sample_images(splits.train, CALIBRATION_IMAGE_COUNT).pixels[:]
    models = {"teacher": restore_model(run, run.baseline), "delivered": restore_model(run, find_model(run, None))}

    workloads = {}
    matches = {}
    for key in product(("onnx", "openvino"), models, ("fp32", "int8")):
        file_format, name, precision = key
        model = models[name]
        file = build_file(model, FileSpec(file_format, precision, frames.shape[1:3]), calibration_pixels)
        runtime = create_default_runtime(file_format, thread_count=1)
        workloads[key] = Workload(runtime.load_file(file), runtime.prepare_input(frames), config.confidence)
        detector = FileDetector(file, runtime)
        matches[key] = evaluate_network(
            lambda pixels, detector=detector: detector.compute_outputs(pixels.numpy()),
            get_task(model),
            splits.test,
            len(model.names),
        )
    timings, _ = measure_latencies(create_timers([*workloads.values()], is_single_threaded=True), [REPETITION_COUNT])
    latencies = {key: timing.latency_ms for key, timing in zip(workloads, timings, strict=True)}

    def build_row(key: tuple[str, str, str]) -> dict[str, str]:
        file_format, name, precision = key
        teacher_ms = min(latencies[file_format, "teacher", other] for other in ("fp32", "int8"))
        change = compare_accuracy(matches[file_format, "teacher", "fp32"], matches[key], config.confidence, 0).map50_95
        return {
            "Runtime": file_format,
            "Model": name,
            "Precision": precision,
            "Latency": f"{latencies[key]:.2f} ms",
            "Over the teacher's fastest": f"{teacher_ms / latencies[key]:.2f}x",
            "Test difference": format_map_difference(change.difference, change.interval),
        }

    print_records(map(build_row, workloads))


if __name__ == "__main__":
    main()
