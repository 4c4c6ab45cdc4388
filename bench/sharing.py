"""Times builds from a shared store, and null builds of many designs. Needs SeaweedFS's `weed` on the PATH."""

import shutil
import sys
from statistics import median

import onnx
from common import CHECKOUT, enter_empty_project, measure_null_build, print_header, print_row, time_call
from networks import SequentialBuilder

sys.path.append(str(CHECKOUT / "tests"))
from support.projects import Project
from support.servers import SeaweedFs, SharedCacheUsers

EXAMPLE_TASKS = ("bitfile:digits-fpga", "firmware:digits-mcu")


def measure_shared_store(label: str, users: SharedCacheUsers) -> None:
    """Print a table row with the time of the user who publishes the example, and the median of five who download it."""

    def time_build(user_name, publishes):
        project = users.create_user(user_name, publishes)
        shutil.copytree(CHECKOUT / "configs", project.root / "configs", dirs_exist_ok=True)
        seconds, _ = time_call(project.run_doit, *EXAMPLE_TASKS)
        assert publishes or project.read_step_names("ran") <= {"import:data"}
        return seconds

    build_seconds = time_build("publisher", publishes=True)
    download_seconds = median(time_build(f"reader{index}", publishes=False) for index in range(5))
    print_row(label, f"{build_seconds:.1f} s", f"{download_seconds:.2f} s", f"{build_seconds / download_seconds:.0f}x")


def main():
    print_header("store", "first user", "other users", "ratio")
    with enter_empty_project() as directory:
        measure_shared_store("directory", SharedCacheUsers(directory))
    with enter_empty_project() as directory:
        server = SeaweedFs(shutil.which("weed"), directory)
        with server.daemon:
            measure_shared_store("S3 on loopback", SharedCacheUsers(directory, **server.get_options("bench")))

    print_header("designs", "steps", "null build", "relative to an empty dodo.py")
    with enter_empty_project() as directory:
        project, model = Project(directory / "nightly"), SequentialBuilder(8).add_dense_layers(*[8] * 33).to_model()
        onnx.save(model, project.root / "configs/model.onnx")
        for design_count in (12, 25, 50, 100):
            for index in range(design_count):
                project.write_design(f"net{index}", model="model.onnx")
            project.run_doit()
            seconds, baseline_seconds = measure_null_build(project.root, min_seconds=4)
            step_count = len(project.read_records())
            print_row(design_count, f"{step_count:,}", f"{seconds:.3f} s", f"{seconds / baseline_seconds:.2f}x")


if __name__ == "__main__":
    main()
