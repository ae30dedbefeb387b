#!/usr/bin/env bash
# Install a wheel into a Python environment, and run the commands from outside the checkout.
# Usage: check_install.sh ENVIRONMENT WHEEL
# The install must not replace a package or add an OpenMMLab package. If ENVIRONMENT has mmdet, detectors are trained too.
# PIP selects the installer, such as "uv pip".
set -euo pipefail
unset PYTHONPATH
VIRTUAL_ENV=$(cd "$1" && pwd)
export VIRTUAL_ENV PATH=$VIRTUAL_ENV/bin:$PATH
read -ra pip <<<"${PIP:-python -m pip}"
wheel=$(cd "$(dirname "$2")" && pwd)/$(basename "$2")
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"
export NOISY_DET_CACHE=cache HF_HUB_OFFLINE=1 HF_HUB_CACHE=hub
list_packages() { "${pip[@]}" list --format=freeze | sort; }

list_packages >before
"${pip[@]}" install -q --no-compile "${wheel}[masks]"
list_packages >after
if comm -23 before after | grep -vE '^(setuptools|noisy.det)='; then
    echo "The install replaced the packages listed above." >&2
    exit 1
fi
if comm -13 before after | grep -iE '^(onedl|mmcv|mmdet|mmengine|mmpretrain|opencv|transformers)'; then
    echo "The install added the packages listed above, which belong to other extras." >&2
    exit 1
fi

# Squares of three colours, as a YOLO data set and as class directories. Random backbone weights avoid a download.
python - <<'PYTHON'
from pathlib import Path

import numpy, safetensors.torch, timm, torch
from PIL import Image

torch.manual_seed(0)
rng = numpy.random.default_rng(0)
safetensors.torch.save_file(timm.create_model("vit_small_patch14_dinov2").state_dict(), "backbone.safetensors")
colours = ["red", "green", "blue"]
for directory in ("yolo/images", "yolo/labels", *(f"classes/{colour}" for colour in colours)):
    Path(directory).mkdir(parents=True)
Path("yolo/classes.txt").write_text("\n".join(colours))
for index in range(96):
    label = index % 3
    x = 7 * index % 56
    y = 11 * index % 56
    image = Image.fromarray(rng.integers(60, 200, (9, 9), "uint8")).resize((84, 84)).convert("RGB")
    image.paste(colours[label], (x, y, x + 28, y + 28))
    image.save(f"yolo/images/{index}.png")
    crop = image.crop((max(x - 9, 0), max(y - 9, 0), min(x + 37, 84), min(y + 37, 84)))
    crop.save(f"classes/{colours[label]}/{index}.png")
    Path(f"yolo/labels/{index}.txt").write_text(f"{label} {(x + 14) / 84} {(y + 14) / 84} {1 / 3} {1 / 3}\n")
PYTHON
clean=(noisy-det clean --backbone backbone.safetensors --resolution 84)

if grep -qiE '^(mmdet|onedl.mmdetection)=' after; then
    # These few scenes suffice to train detectors. The environment without mmdet is the one that trains the corrector.
    scenes=$PWD/scenes
    python - "$scenes" <<'PYTHON'
import pathlib, sys

from noisy_det.demo.scenes import write_scenes

for split in ("train", "val"):
    write_scenes(pathlib.Path(sys.argv[1]), split, 8, seed=0)
PYTHON
    noisy-det train demo/dual_head --cfg-options data_root="$scenes" train_cfg.max_epochs=1 >train.log
    "${clean[@]}" "$scenes/val.json" --out cleaned --cfg-options train_cfg.max_epochs=1
    ls work_dirs/dual_head/epoch_1.pth cleaned/report.html cleaned/model/model.pth
    exit
fi

# Without mmdet, `clean` must do everything except train a detector.
for data in yolo classes; do
    noisy-det check "$data"
    noisy-det corrupt "$data" --out "$data-noisy" --label-noise 0.1
    [ "$data" = classes ] || cp -r yolo/images yolo-noisy
    "${clean[@]}" "$data-noisy" --out "$data-audit"
    { echo image,annotation; grep -m 1 "wrong class" "$data-audit/findings.csv" | cut -d, -f1,2; } >checked.csv
    noisy-det apply "$data-audit" checked.csv
    ls -d "$data-audit/report.html" "$data-audit/dataset"
done
