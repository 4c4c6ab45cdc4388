"""Compares the firmware's instruction count, RAM and flash with CMSIS-NN's, and measures untuned layer shapes."""

import sys

from common import CHECKOUT, enter_empty_project, parse_arguments, print_header, print_row

import bitkiln

sys.path.append(str(CHECKOUT / "tests"))
from support.tflite_models import VALID, TfliteModelBuilder

BOARDS = {"M4": "mps2-an386", "M55": "mps3-an547", "M0+": "nucleo-g0b1re", "RV32": "virt-rv32"}
# (M4 instructions, M55 instructions, M4 flash bytes, M4 RAM bytes). docs/benchmarks.md describes the measurement.
CMSIS_NN_METRICS = {
    "tiny_anomaly": (570_368, 60_426, 276_492, 768),
    "tiny_keywords": (7_225_819, 1_726_560, 52_752, 16_256),
    "tiny_resnet": (28_502_341, 4_602_228, 101_568, 51_456),
    "tiny_wake_words": (22_600_121, 6_233_183, 269_244, 56_320),
}
# (input shape, a function that adds the layer to a model, multiply-adds per output element)
UNTUNED_LAYERS = {
    "3x3 on 17x13x19, to 23": ((17, 13, 19), lambda model, x: model.add_conv(x, 23, (3, 3)), 171),
    "5x5 stride 2 on 31x27x3, to 14": ((31, 27, 3), lambda model, x: model.add_conv(x, 14, (5, 5), (2, 2), VALID), 75),
    "3x3 dilation 2 on 14x14x24, to 40": (
        (14, 14, 24),
        lambda model, x: model.add_conv(x, 40, (3, 3), dilations=(2, 2)),
        216,
    ),
    "1x7 on 1x150x20, to 36": ((1, 150, 20), lambda model, x: model.add_conv(x, 36, (1, 7)), 140),
    "1x1 on 11x11x72, to 50": ((11, 11, 72), lambda model, x: model.add_conv(x, 50, (1, 1)), 72),
    "depthwise 5x5 on 15x15x40": ((15, 15, 40), lambda model, x: model.add_conv(x, 40, (5, 5), groups=0), 25),
    "dense 333, to 77": ((333,), lambda model, x: model.add_dense(x, 77), 333),
}


def measure_firmware(model_path, cpu):
    """Build the firmware of ``model_path`` for ``cpu``, and return its metrics."""
    design = bitkiln.build(model_path, board=BOARDS[cpu])
    design.make("firmware")
    return design.report()["firmware"]


def compare_with_cmsis_nn(models_directory, names):
    """Print the metrics of the MLPerf Tiny models ``names``, and their ratios to CMSIS-NN's."""
    instruction_titles = "M4 instructions", "reduction", "M55 instructions", "reduction"
    memory_titles = "M4 flash", "relative to CMSIS-NN", "M4 RAM", "relative to CMSIS-NN"
    print_header("model", *instruction_titles, *memory_titles, "stack")
    for name in names:
        m4, m55 = (measure_firmware(models_directory / name / "model.tflite", cpu) for cpu in ("M4", "M55"))
        cmsis_m4_instructions, cmsis_m55_instructions, cmsis_flash_bytes, cmsis_ram_bytes = CMSIS_NN_METRICS[name]
        print_row(
            name,
            f"{m4['instructions']:,}",
            f"{cmsis_m4_instructions / m4['instructions']:.2f}x",
            f"{m55['instructions']:,}",
            f"{cmsis_m55_instructions / m55['instructions']:.2f}x",
            f"{m4['flash_bytes']:,}",
            f"{m4['flash_bytes'] / cmsis_flash_bytes:.2f}",
            f"{m4['ram_bytes']:,}",
            f"{m4['ram_bytes'] / cmsis_ram_bytes:.2f}",
            m4["stack_bytes"],
        )


def measure_untuned_layers():
    """Print the instructions per multiply-add of each of UNTUNED_LAYERS on each CPU."""
    print_header("int8 layer", *BOARDS)
    for name, (input_shape, add_layer, reduction_size) in UNTUNED_LAYERS.items():
        model = TfliteModelBuilder()
        path = model.save_model(add_layer(model, model.add_input(*input_shape)))
        product_count = model.compute_expected_outputs()[0][0].size * reduction_size
        print_row(name, *(f"{measure_firmware(path, cpu)['instructions'] / product_count:.2f}" for cpu in BOARDS))


def main():
    models_directory, names = parse_arguments(__doc__)
    with enter_empty_project():
        compare_with_cmsis_nn(models_directory, names or CMSIS_NN_METRICS)
        measure_untuned_layers()


if __name__ == "__main__":
    main()
