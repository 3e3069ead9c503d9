"""A detector from its file to boxes: its mAP, and the example's two applications."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from bundles import DEFAULTS
from models import Net
from npuseal import Limits, Task
from npuseal.conformance.detection import detections
from npuseal.data.boxes import boxes_of
from npuseal.errors import InputError
from projects import REPOSITORY, Folder

CELLS = [(x, y) for y in range(4, 32, 8) for x in range(4, 32, 8)]
FOLDER = "/opt/npuseal/yolo/current"
# Each picture is twice as wide as high, so its letterbox has margins. It has one square: its cell, and its colour.
SQUARES = [(4, 0), (6, 1), (9, 0), (11, 1)]


def finder_of_squares():
    """As YOLOv8 lays it out. Each cell has a box of its own size, and a score for red and for green."""
    net, weights = Net(), np.zeros((6, 3, 8, 8), np.float32)
    weights[4:] = np.reshape([[1, -1, 0], [-1, 1, 0]], (2, 3, 1, 1)) / 64
    x = net.node("Reshape", net.node("Conv", net.input("images", [1, 3, 32, 32]), weights, strides=[8, 8]), [1, 6, 16])
    return net.model(
        net.node("Add", x, np.float32([(*cell, 8, 8, 0, 0) for cell in CELLS]).T / np.float32([[32]] * 4 + [[1]] * 2))
    )


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder, annotations = Folder.create(tmp_path_factory.mktemp("detect")), []
    onnx.save(finder_of_squares(), folder / "yolo.onnx")
    for index, (cell, kind) in enumerate(SQUARES):
        pixels, (x, y) = np.zeros((32, 64, 3), np.uint8), 2 * np.subtract(CELLS[cell], (4, 12))
        pixels[y : y + 16, x : x + 16, kind] = 255
        folder.write(f"labels/{index}.txt", f"\ufeff{kind} {(x + 8) / 64} {(y + 8) / 32} 2.5e-01 0.5\r\n")
        (folder / "images").mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"images/{index}.png")
        annotations.append(
            {"image_id": index, "category_id": 7 + kind, "bbox": [int(x), int(y) + 16 * (index == 3), 16, 16]}
        )
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(len(SQUARES))]
    folder.write(
        "coco.json", json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 8}, {"id": 7}]})
    )
    folder.scons("model=yolo.onnx", "calibrate=images", "preprocess=letterbox", "input=pixels", "method=minmax")
    return folder


@pytest.mark.slow
def test_evaluate_gives_the_map_from_either_kind_of_labels(project):
    command = [
        "evaluate",
        "dist/yolo-sim.tar",
        "--model",
        "yolo.onnx",
        "--data",
        "images",
        "--task",
        "detect",
        "--json",
    ]
    accuracy = json.loads(project.npuseal(*command).stdout)["accuracy"]
    assert (accuracy["model"], accuracy["bundle"], accuracy["map50_95"]["model"]) == (1, 1, 1)
    misplaced = json.loads(project.npuseal(*command, "--labels", "coco.json", "--at-least", "0.9", status=1).stdout)
    assert 0.6 < misplaced["accuracy"]["bundle"] < 0.8
    assert "at least 90.00% mAP50" in misplaced["message"]


@pytest.mark.slow
def test_boxes_have_no_top_1_and_few_labels_are_counted(project):
    shutil.copytree(project / "images", project / "few")
    shutil.copy(project / "labels/0.txt", project / "few")
    command = ["evaluate", "dist/yolo-sim.tar", "--model", "yolo.onnx", "--data", "few"]
    printed = project.npuseal(*command).stdout
    assert ("top-1" in printed, "--task detect" in printed) == (False, True)
    assert "--task detect" in project.npuseal(*command, "--at-least", "0.1", status=2).stderr
    assert "boxes for 1 of 4 pictures" in project.npuseal(*command, "--task", "detect").stdout
    project.npuseal("report", "dist/yolo-sim.tar", "-o", "page.html")
    assert "boxes for 1 of 4 pictures" in (project / "page.html").read_text().partition("Error by layer")[2][:2000]


@pytest.mark.slow
def test_python_and_c_find_the_same_box(project, context):
    script = REPOSITORY / "examples/detect/detect.py"
    printed = project.run(sys.executable, script, "dist/yolo-sim.tar", "images/1.png", "out.png").stdout
    assert printed.startswith("class 1, score 0.")
    assert printed.endswith("box 32 0 48 16\n")
    unnamed = project.run(sys.executable, script, "dist/yolo-sim.tar", "images/1.png", "out", status=2)
    assert "out: expected a name with a picture's extension" in unnamed.stderr
    assert Image.open(project / "out.png").getpixel((33, 14)) == (255, 0, 0)

    for command in ("keygen --out k", "trust add k.pub", "approve dist/yolo-sim.tar --key k.key", "image new root"):
        project.npuseal(*command.split())
    project.npuseal("publish", "dist/yolo-sim.tar", "--image", "root")
    arguments = ["-std=c99", "-Wall", "-Wextra", "-Werror", "a.c", f"-Iroot{FOLDER}/include", f"-Lroot{FOLDER}/lib"]
    arguments += ["-lnpuseal_yolo", f"-Wl,-rpath,{FOLDER}/lib,--disable-new-dtags,-rpath-link,root/lib64"]
    inputs = {"a.c": script.with_suffix(".c"), "root": project / "root"}
    program = context.simulator_files.cross.build(arguments, inputs, driver="gcc")
    frame = Image.new("RGB", (32, 32), (114,) * 3)
    frame.paste(Image.open(project / "images/1.png").resize((32, 16), Image.Resampling.BILINEAR), (0, 8))
    device = context.device(DEFAULTS.target("sim"), project / "root")
    outcome = device.execute(Task({"a": program}, ["a", FOLDER], Limits(wall_seconds=60), frame.tobytes()))
    assert printed.replace("32 0 48 16", "16 8 24 16").encode() in outcome.stderr
    assert (255, 0, 0) in (Image.frombytes("RGB", (32, 32), outcome.stdout).getpixel((20, y)) for y in (7, 8))


def test_yolov5s_rows_have_a_score_for_any_object_and_overlaps_of_one_class_are_one():
    rows = np.zeros((1, 20, 7))
    rows[0, :3] = [[10, 10, 8, 8, 0.5, 0.8, 0], [11, 10, 8, 8, 0.9, 1, 0], [11, 10, 8, 8, 0.5, 0, 0.5]]
    assert detections(rows, (32, 32)).tolist() == [[7, 6, 8, 8, 0, 0.9], [7, 6, 8, 8, 1, 0.25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [("0 10 10 5 5", r"a\.txt:1: expected a class"), ("\ncat 0.5 0.5 0.1 0.1", r"a\.txt:2"), ("", "found none")],
)
def test_wrong_labels_are_named(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        boxes_of([tmp_path / "a.jpg"], [(8, 8)], None)
