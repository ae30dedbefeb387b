"""``apply`` is atomic, and never writes through a link."""

import errno
import itertools
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from reviews import (
    DOG,
    TIGHT,
    build_class_directories,
    build_yolo_dataset,
    fill_table,
    make_decision,
    read_files,
    read_table,
    save_decisions,
    write_audit,
)

from noisy_det.audit.findings import Finding
from noisy_det.audit.review.apply import apply
from noisy_det.audit.storage import transaction
from noisy_det.cli import main
from noisy_det.data.io.copying import CopyPlan
from noisy_det.utils.errors import UsageError

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and links"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]

STORED = Path(__file__).parents[1] / "stored"
MANUAL_EDIT = b"3 0.5 0.5 0.5 0.5\n"
WRITE_EVENTS = "os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.link", "os.chmod", "os.utime"
COMPLETED = 0
INTERRUPTED = 1


def run_with_failure(action, failure_index, failure_mode):
    """Run ``action`` in a child process whose writes fail from ``failure_index`` on. Return whether one failed."""
    if process_id := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) != COMPLETED
    counter = itertools.count()
    failures = []

    def fail_write(event, arguments):
        is_open = event == "open" and arguments[1] is not None and arguments[2] & os.O_CREAT
        if (is_open or event in WRITE_EVENTS) and next(counter) >= failure_index:
            failures.append(event)
            if is_open:  # The file is created or truncated, and its content never arrives.
                os.close(os.open(arguments[0], arguments[2], 0o644))
            if failure_mode == "kill":
                os._exit(INTERRUPTED)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    try:
        sys.addaudithook(fail_write)
        action()
    finally:
        os._exit(INTERRUPTED if failures else COMPLETED)


def build_yolo_scenario(root):
    audit = write_audit(build_yolo_dataset(root / "in"), root / "out")
    for name in ("0.txt", "notes.md"):
        (root / "out/dataset/labels" / name).write_bytes(MANUAL_EDIT)
    fill_table(root / "out/findings.csv", {3: "accepted"})
    decisions = make_decision(audit, 0, 1, "keep"), make_decision(audit, 2, None, "delete")
    return root / "out", dict(decisions=save_decisions(root / "decisions.json", *decisions))


def build_class_directory_scenario(root):
    audit = write_audit(
        build_class_directories(root / "in"), root / "out", [Finding("wrong class", 0, 0, 1, (0, 0, 1, 1), DOG, True)]
    )
    decisions = make_decision(audit, 0, 0, "keep"), make_decision(audit, 4, 0, "change", "zebra")
    return root / "out", dict(decisions=save_decisions(root / "decisions.json", *decisions))


def build_format_1_scenario(root):
    stored = shutil.copytree(STORED / "audit_v1_untidy", root / "stored")
    return stored / "audit", dict(decisions=stored / "decisions.json", data=stored / "given")


def read_results(directory):
    return {name: content for name, content in read_files(directory).items() if not Path(name).name.startswith(".")}


@pytest.mark.slow
@pytest.mark.parametrize("failure_mode", ["kill", "full disk"])
@pytest.mark.parametrize(
    "build_scenario", [build_yolo_scenario, build_class_directory_scenario, build_format_1_scenario]
)
def test_apply_recovers_from_any_failed_write(tmp_path, caplog, build_scenario, failure_mode):
    out, arguments = build_scenario(tmp_path)
    pristine = shutil.copytree(out, tmp_path / "pristine")
    apply(out, **arguments)
    expected = read_results(out)
    expected_notices = [message for message in caplog.messages if "kept" in message]

    for failure_index in itertools.count():
        shutil.rmtree(out)
        shutil.copytree(pristine, out)
        caplog.clear()
        if not run_with_failure(lambda: apply(out, **arguments), failure_index, failure_mode):
            break
        apply(out, **arguments)
        assert read_results(out) == expected, f"after a failure at write {failure_index}"
        assert [message for message in caplog.messages if "kept" in message] == expected_notices
        assert "restored:" not in caplog.text
    assert failure_index > 15


def test_full_disk_leaves_directory_unchanged(tmp_path, out, audit):
    path = save_decisions(tmp_path / "decisions.json", make_decision(audit, 0, 1, "keep"))
    expected = read_results(out)
    assert run_with_failure(lambda: apply(out, path), 5, "full disk")
    assert {name: content for name, content in read_results(out).items() if "staging" not in name} == expected


def test_edits_after_an_interrupted_commit_are_preserved(tmp_path, out, audit, caplog, monkeypatch):
    path = save_decisions(tmp_path / "decisions.json", make_decision(audit, 1, 0, "change", box=TIGHT))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(transaction, "move_file", Mock(side_effect=KeyboardInterrupt))
        apply(out, path)
    (out / "dataset/labels/1.txt").write_bytes(MANUAL_EDIT)
    fill_table(out / "findings.csv", {3: "accepted"})
    apply(out)
    assert (out / "earlier/edited-1/labels/1.txt").read_bytes() == MANUAL_EDIT
    assert "edited-1/labels/1.txt" in caplog.text
    assert [row["decision"] for row in read_table(out / "findings.csv")] == ["", "", "accepted", "accepted", ""]


@pytest.mark.parametrize("name", ["dataset", "dataset/images", "dataset/labels", "state", "pictures", "earlier"])
def test_apply_refuses_linked_directory(tmp_path, out, audit, name):
    path = save_decisions(tmp_path / "decisions.json", make_decision(audit, 0, 1, "keep"))
    (out / name).mkdir(exist_ok=True)
    external = (out / name).rename(tmp_path / "external")
    (out / name).symlink_to(external)
    expected = read_files(external), read_files(out)
    with pytest.raises(SystemExit, match="is a symbolic link"):
        main(["apply", str(out), str(path)])
    assert read_files(external) == expected[0]
    assert {name: content for name, content in read_files(out).items() if "lock" not in name} == expected[1]


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_apply_leaves_targets_of_linked_files_unchanged(tmp_path, out, audit, create_link):
    (out / "state/.lock").write_text("not empty")
    external = shutil.copytree(out, tmp_path / "external")
    expected = read_files(external)
    for name in expected:
        (out / name).unlink()
        create_link(out / name, external / name)
    apply(
        out,
        save_decisions(
            tmp_path / "decisions.json", make_decision(audit, 0, 1, "keep"), make_decision(audit, 2, None, "delete")
        ),
    )
    assert read_files(external) == expected
    assert read_files(out / "dataset")["labels/0.txt"] != expected["dataset/labels/0.txt"]


def test_apply_leaves_hard_linked_input_unchanged(tmp_path, out):
    data = build_class_directories(tmp_path / "in")
    audit = write_audit(data, tmp_path / "unlinked", [])
    audit.write(out, link=True)
    expected = read_files(data)
    decisions = make_decision(audit, 0, 0, "change", "dog"), make_decision(audit, 1, None, "delete")
    apply(out, save_decisions(tmp_path / "decisions.json", *decisions))
    assert read_files(data) == expected
    assert (out / "dataset/dog/cat_0.png").samefile(data / "cat/0.png")


def test_apply_refuses_its_copy_as_input(tmp_path, out):
    write_audit(build_yolo_dataset(tmp_path / "in"), out, [])
    with pytest.raises(UsageError, match="Name the original"):
        apply(out, data=out / "dataset")


def test_copy_rejects_path_outside_target(tmp_path):
    with pytest.raises(UsageError, match="outside the output directory"):
        CopyPlan({Path("labels/../../escaped.txt"): b""}).write_to(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_handoff_refuses_linked_record_directory(tmp_path, out, audit):
    (out / "state/handoffs").symlink_to(tmp_path / "in")
    expected = read_files(tmp_path / "in")
    with pytest.raises(SystemExit, match="is a symbolic link"):
        main(["handoff", str(out), "--to", "cvat", "--out", str(tmp_path / "task")])
    assert read_files(tmp_path / "in") == expected
