"""The manual's block for configs that import their classes."""

import math
import re

import pytest
from helpers import MMDET, ROOT, load_demo_config, read_logged_values, run_python
from mmdet import registry
from mmengine.config import Config
from mmengine.registry import Registry

from noisy_det.cli import main
from noisy_det.plugins import host_script

REGISTRIES = [
    candidate for candidate in vars(registry).values() if isinstance(candidate, Registry) and candidate.scope == "mmdet"
]


def convert_to_imports(text):
    """Rewrite a config's source as a user of read_base has it: classes in place of names, and no scope."""
    imports = set()

    def replace_type_name(match):
        registered_class = next(filter(None, (candidate.get(match[1]) for candidate in REGISTRIES)), None)
        if (
            not registered_class
            or registered_class.__name__ != match[1]
            or registered_class.__module__.startswith("noisy_det")
        ):
            return match[0]
        imports.add(f"from {registered_class.__module__} import {registered_class.__name__}\n")
        return f"type={match[1]}"

    text = re.sub(r"\btype='(\w+)'", replace_type_name, text)
    return "".join(sorted(imports)) + text + "default_scope = None\n"


@pytest.mark.slow
@pytest.mark.classic
def test_read_base_block_trains_and_exports(scenes, tmp_path):
    cfg = load_demo_config(scenes, tmp_path / "run").to_dict()
    for key in ("custom_imports", "custom_hooks", "runner_type"):
        del cfg[key]
    cfg["model"]["type"] = "FasterRCNN"
    (tmp_path / "my_config.py").write_text(convert_to_imports(re.sub(r"_scope_='\w+',", "", Config(cfg).pretty_text)))
    block = (ROOT / "docs/drop-in.md").read_text("utf-8").split("```python\n")[3].split("```")[0]
    paper = 'model.update(type="NoiseResistantRCNN")\n'
    paper += 'custom_hooks += [dict(type="CABBCHook", warmup=0), dict(type="SoftLabelHook")]\n'
    (config := tmp_path / "corrected.py").write_text(block + paper)
    run_python(MMDET / "tools/train.py", config, cwd=ROOT)
    log = read_logged_values(tmp_path / "run")
    assert math.isfinite(log["loss"]) and log["moved"] > 0 and "changed" in log
    main(["export", str(config), str(tmp_path / "run/epoch_1.pth"), "--out", str(tmp_path / "out")])
    exported = Config.fromfile(tmp_path / "out/config.py")
    assert (exported.model.type, exported.custom_hooks) == ("FasterRCNN", [])


def test_host_is_detected_from_model_class(tmp_path):
    (tmp_path / "config.py").write_text(
        "from mmpretrain.models import ImageClassifier\nmodel = dict(type=ImageClassifier)"
    )
    assert host_script._detect_host([str(tmp_path / "config.py")]) == "mmpretrain"
