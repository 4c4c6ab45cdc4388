"""``bitkiln.tasks``, which a project's dodo.py calls."""

import atexit
import gc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from doit.task import Task


def tasks(dodo: str) -> tuple[dict[str, Any], Callable[[], Iterator[Task]]]:
    """Return ``DOIT_CONFIG``, and a task creator for the designs in the configs/ directory beside the file ``dodo``."""
    gc.set_threshold(100_000)  # by default, collecting during the large imports takes a tenth of a small rebuild
    atexit.register(gc.freeze)  # the collection at exit takes another tenth
    # Imported only now, so that the threshold applies.
    from ..engine.processes import count_cores
    from ..report.last_run import UNFINISHED_RUN_MESSAGE
    from .command import find_loading_command
    from .invocation import Invocation, convert_errors

    root = Path(dodo).absolute().parent
    if importing_command := find_loading_command():
        Invocation(root, importing_command).record_run(UNFINISHED_RUN_MESSAGE)  # the rest of dodo.py may raise

    def task_bitkiln() -> Iterator[Task]:
        if command := find_loading_command():
            # Planning needs the user's tasks, so it waits until doit has loaded them, and then replaces this one.
            placeholder = Task("_bitkiln", None)
            command.wrap_execution(partial(Invocation(root, command).execute_command, placeholder))
            yield placeholder
        else:
            from .standalone_tasks import create_standalone_tasks

            with convert_errors(root):
                yield from create_standalone_tasks(root)

    # With an empty `dep_file`, doit's database is in artifacts/.
    config = {"backend": "json", "dep_file": "", "par_type": "thread", "num_process": count_cores(), "continue": True}
    return config, task_bitkiln
