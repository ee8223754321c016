"""Train a teacher as users do: a pretrained body in yolov5n, fine-tuned by stock `YOLO.train`. Prints the wall time.

    python benchmarks/pretrained_teacher.py DATA COCO_CHECKPOINT.pt OUTPUT_DIRECTORY --imgsz 320 --epochs 100

The checkpoint is a classic YOLOv5n, whose layers before the head are those of yolov5n.
"""

from pathlib import Path

from common import create_parser
from stock import TEACHER_FILE, train_stock_teacher

from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.inference.export import serialize_pt


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("checkpoint")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--imgsz", type=int, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    arguments = parser.parse_args()
    output_directory = arguments.output_directory.resolve()
    output_directory.mkdir(parents=True)

    model = load_model("yolov5n").model
    model.model[:-1].load_state_dict(load_model(arguments.checkpoint).model.model[:-1].state_dict())
    initial_path = output_directory / "initial.pt"
    initial_path.write_bytes(serialize_pt(model, arguments.imgsz, {}))
    seconds = train_stock_teacher(
        arguments.data, str(initial_path), arguments.imgsz, arguments.epochs, output_directory, batch=16, nbs=16
    )
    print(f"{output_directory / TEACHER_FILE}: {seconds:.0f} s")


if __name__ == "__main__":
    main()
