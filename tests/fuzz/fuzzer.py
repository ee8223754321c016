"""Feeds parsers mutated copies of valid input: `python tests/fuzz/fuzzer.py PARSER... [--count N] [--seed N]`.

Each input must be accepted, or rejected with an InputError, within the CPU and memory limits. The fuzzer is a separate
process because it lowers the hard limit on memory, which cannot be raised again.
"""

import argparse
import hashlib
import json
import random
import re
import resource
import signal
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from functools import partial
from pathlib import Path

import psutil

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space_spec import read_space
from ghostgraft.workers.data import read_dataset
from ghostgraft.workers.uploads import bundle
from ghostgraft.workers.uploads.blob_store import CHUNK_HEADER, BlobStore, parse_chunks

MAX_CPU_SECONDS = 5  # per input
MAX_EXTRA_BYTES = 2**29  # of address space, beyond that of the imported modules

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))
TEXT_FRAGMENTS = [
    *"[]{},:=-?*&!|>#%@~/\\'\" \0\t\n\r\x1b²٣é\ufeff",
    *("..", "<<", "*a", "&a ", "---", "\n- ", "\n  ", "!!binary ", "!!set ", "!!bool ", "!!python/name:os.x "),
    *("0", "-1", "1e999", "nan", ".inf", "NaN", "0x10", "010", "1_0", "2024-13-45", "true", "null", "9" * 5000),
    *(r'"\ud800"', r'"\0"', r'"\U99999999"', "x" * 300, ALIAS_BOMB),
]
FRAGMENTS = [*(text.encode() for text in TEXT_FRAGMENTS), b"\xff", b"\xff\xfe", b"\xff" * 8]

PIXELS = b"pixels"
DIGEST = hashlib.sha256(PIXELS)
WHOLE_CHUNK = CHUNK_HEADER.pack(DIGEST.digest(), len(PIXELS), 0, len(PIXELS)) + PIXELS
PARTIAL_CHUNK = CHUNK_HEADER.pack(DIGEST.digest(), len(PIXELS), 0, 3) + PIXELS[:3]
BUNDLE_HEADER = {"classes": ["a", "b"], "notes": ["A note."], "fingerprint": "0" * 64, "counts": [1, 1, 1]}
IMAGE = {"digest": DIGEST.hexdigest(), "width": 9, "height": 9, "boxes": [[0, 0.5, 1, 1]], "classes": [1]}
IMAGE["ignored"] = [[[0, 0, 0.5, 1], 0, True]]
CONFIG = """data: my data
model: [yolov5n, best.pt]
out: runs/a
task: compare
plan: ["7=ghost,8=w50"]
space: full
max-drop: 0.5
no_early_stopping: true
"""
SPACE = "options: [ghost, width]\nsites:\n  2-8: [w50, d1]\n  head:\n  neck: dcn\nexclude: 4, p3\n"
DARKNET = "classes = 1\ntrain = data/list.txt\nvalid = absent.txt\nnames = obj.names\n"
NDJSON = '{"task": "detect", "path": ".", "class_names": {"0": "a"}}\n' + "".join(
    json.dumps({"file": f"{index}.png", "split": "train", "annotations": {"boxes": [[0, 0.5, 0.5, 0.2, 0.2]]}}) + "\n"
    for index in range(3)
)
CVAT_SHAPES = '<box label="a" xtl="1" ytl="1" xbr="3" ybr="3" rotation="9"/><polygon label="b" points="1,1;2,3;4,1"/>'
CVAT_IMAGES = "".join(f'<image name="{index}.png" width="4" height="4">{CVAT_SHAPES}</image>' for index in range(3))
CVAT = f"<annotations><meta><labels><label><name>a</name></label></labels></meta>{CVAT_IMAGES}</annotations>"
REGION = {"x": 9, "y": 9, "width": 50, "height": 50, "rotation": 9, "rectanglelabels": ["a"]}
ANNOTATION = {"result": [{"original_width": 4, "original_height": 4, "value": REGION}]}
TASKS = [{"id": index, "data": {"image": f"/{index}.png"}, "annotations": [ANNOTATION]} for index in range(3)]


def parse_plan(content):
    plan = Plan.parse(content.decode(errors="surrogateescape"))  # as a command line argument is decoded
    assert Plan.parse(str(plan)) == plan


def parse_config(content):
    Path("file").write_bytes(content)
    config = load_config({}, Path("file"), local=True)
    assert type(config).model_validate_json(config.model_dump_json()) == config  # as a run stores it


def parse_space(content):
    Path("file").write_bytes(content)
    space = read_space("file")
    assert type(space).model_validate_json(space.model_dump_json()) == space


def parse_bundle(content):
    """A bundle lists an upload's images and labels."""
    parse_upload_batch(WHOLE_CHUNK)
    file = Path("uploads/named/file.bundle")
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content)
    bundle.check_bundle(file)
    dataset = bundle.open_dataset(file)
    for sample in dataset.samples:
        assert len(sample.boxes) == len(sample.classes)
        assert sample.path.read_bytes() == PIXELS
        assert all(class_id < len(dataset.classes) for class_id in (*sample.classes, *sample.ignored.classes))


def parse_upload_batch(content):
    store = BlobStore(Path("uploads"))
    for chunk in parse_chunks(content):
        store.add_chunk(chunk)
        if store.has_blob(chunk.digest):
            assert hashlib.sha256(Path(store.get_path(chunk.digest)).read_bytes()).hexdigest() == chunk.digest


def parse_dataset_file(name, content):
    if not Path("obj.names").exists():
        for index in range(3):
            Path(f"{index}.png").write_bytes(b"P5 4 4 255 " + bytes([index]) * 16)
            Path(f"{index}.txt").write_text("0 .5 .5 .2 .2")
        Path("list.txt").write_text("0.png\n1.png\n2.png")
        Path("obj.names").write_text("a")
    Path(name).write_bytes(content)
    dataset = read_dataset(Path(name), allowed_directories=[Path.cwd()])
    assert all(((sample.boxes >= 0) & (sample.boxes <= 1)).all() for sample in dataset.samples)


PARSERS = {  # each with a valid input
    "darknet": (partial(parse_dataset_file, "obj.data"), DARKNET.encode()),
    "ndjson": (partial(parse_dataset_file, "set.ndjson"), NDJSON.encode()),
    "cvat": (partial(parse_dataset_file, "annotations.xml"), CVAT.encode()),
    "label_studio": (partial(parse_dataset_file, "project.json"), json.dumps(TASKS).encode()),
    "plan": (parse_plan, b"6=w50_d1, 7=ghost,levels=p3_p4,p3=box16,imgsz=320"),
    "config": (parse_config, CONFIG.encode()),
    "space": (parse_space, SPACE.encode()),
    "bundle": (parse_bundle, "\n".join(map(json.dumps, [BUNDLE_HEADER, IMAGE, IMAGE, IMAGE])).encode()),
    "upload_batch": (parse_upload_batch, PARTIAL_CHUNK + WHOLE_CHUNK + PARTIAL_CHUNK),
}


def mutate_input(content, rng):
    tokens = re.findall(rb"\w+|\W", content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        index = rng.randrange(len(tokens))
        fragment = rng.choice(rng.choice([FRAGMENTS, FRAGMENTS, tokens, [b""]]))
        if rng.random() < 0.03:
            fragment *= rng.choice([2000, 2**20]) // max(len(fragment), 1)
        tokens[index] = fragment + tokens[index] * rng.randrange(2)
    return b"".join(tokens)


def exit_on_timeout(signal_number, frame):
    raise SystemExit(f"An input took over {MAX_CPU_SECONDS} s of CPU time.")


def fuzz_parser(name, input_count, seed):
    """Return the numbers of accepted and rejected inputs. Any other outcome is raised."""
    parse, valid_content = PARSERS[name]
    rng = random.Random(seed)
    outcomes = Counter()
    parse(valid_content)
    for _ in range(input_count):
        content = mutate_input(valid_content, rng)
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        try:
            parse(content)
            outcomes["accepted"] += 1
        except InputError:
            outcomes["rejected"] += 1
        except BaseException:
            print(f"The {name} input, of {len(content):,} bytes: {content[:600]!r}", file=sys.stderr)
            raise
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=PARSERS)
    parser.add_argument("--count", type=int, default=500, help="inputs per parser")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    max_bytes = psutil.Process().memory_info().vms + MAX_EXTRA_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    signal.signal(signal.SIGPROF, exit_on_timeout)
    outcomes = {}
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            outcomes[name] = fuzz_parser(name, arguments.count, arguments.seed)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
