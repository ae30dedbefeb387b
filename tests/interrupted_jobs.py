"""Jobs that run in a separate process, so that a test can interrupt them."""

import os
import resource
import signal
import threading
import time
from pathlib import Path

import torch
from counting import Counting

from noisy_det.api import cleaning, finding
from noisy_det.cli import main

MAX_FILE_BYTES = 100_000


def run_job(job, arguments, failure_mode=None, delay=0.0):
    """Run a job. After ``delay`` seconds, ``"kill"`` it, or make it exit at its next large write (``"file limit"``)."""
    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if failure_mode == "file limit":
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def inject_failure():
        time.sleep(delay)
        if failure_mode == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))

    if failure_mode:
        threading.Thread(target=inject_failure, daemon=True).start()
    job(*arguments)


def train(out, config, *options):
    main(["train", config, "--resume", "--work-dir", str(out), "--cfg-options", *options])


def clean(out, data):
    estimate = finding.fit_detection_model
    finding.fit_detection_model = lambda *args, **kwargs: estimate(*args, **kwargs, steps=60)
    options = ["train_cfg.max_epochs=3", "default_hooks.checkpoint.interval=1", "train_dataloader.batch_size=8"]
    model = dict(config="demo/uncorrected", cfg_options=options)
    cleaning.clean(
        Path(data), out, backbone=Counting(out.with_name(f"{out.name}-cache")), resolution=112, resume=True, **model
    )
