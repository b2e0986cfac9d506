"""The command line in a process that meets its fate at a chosen moment.

    python driver.py FATE ARGUMENTS...

FATE is "none", "SIGNAL@STEP" for a signal after that batch, "save@TASK" for SIGKILL while that
task's checkpoint is half-written, or "full@STEP" for a disk that is full from that batch on.
"""

import os
import resource
import signal
import sys

from bcl_jax import Callback, cli
from bcl_jax.training import recording, run_batch


def before_renaming(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(f"task-{moment}-step-0/runs-0-6.shard"):
        os.kill(os.getpid(), signal.SIGKILL)


class Fate(Callback):
    def on_progress(self, event):
        recording._WRITER.submit(int).result()  # So that the moment fixes what has been saved.
        if str(event.progress.step) == moment and fate == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        elif str(event.progress.step) == moment and fate.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[fate])


if __name__ == "__main__":
    fate, _, moment = sys.argv[1].partition("@")
    if fate == "save":
        sys.addaudithook(before_renaming)
    run_batch.CHUNK_SECONDS = 0.0
    cli.commands.ProgressBar = lambda label: Fate()
    sys.exit(cli.main(sys.argv[2:]))
