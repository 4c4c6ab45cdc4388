"""Measures area, Fmax, throughput, estimation error and the rebuild time after retraining, on ulx3s-85f."""

import onnx
from common import enter_empty_project, parse_arguments, print_header, print_row, shuffle_weights, time_call

import bitkiln

TARGETS = {
    "tfc_1w1a": {"fps": 500_000, "clock_mhz": 100},
    "tfc_2w2a": {"fps": 100_000},
    "brevitas_residual_cnn": {"fps": 10_000},
    "cnv_2w2a": {},
    "jet_tagger_6bit": {"fps": 200_000},
    "residual_skip": {},
    "negative_batchnorm_scale": {"fps": 50_000},
}


def build_bitstream(model, target, data_path):
    """Build ``model`` through the bitfile stage, and return the design."""
    design = bitkiln.build(model, board="ulx3s-85f", target=target, data=data_path)
    design.make("bitfile")
    return design


def main():
    models_directory, names = parse_arguments(__doc__)
    resource_titles = "LUTs (estimate's error)", "block RAMs", "DSPs"
    print_header("model", "samples/s", "cycles (predicted)", *resource_titles, "Fmax", "full build", "after retraining")
    for name in names or TARGETS:
        model, target = onnx.load(models_directory / name / "model.onnx"), TARGETS.get(name, {})
        calibration_path = models_directory / name / "calibration.npz"
        data_path = calibration_path if calibration_path.exists() else None
        with enter_empty_project():
            build_seconds, design = time_call(build_bitstream, model, target, data_path)
            rebuild_seconds, _ = time_call(build_bitstream, shuffle_weights(model), target, data_path)
            for stage in ("codegen", "rtlsim"):
                design.make(stage)
        report = design.report()
        estimate, utilization = report["codegen"]["estimate"], report["synthesis"]
        cycles, clock_mhz = report["rtlsim"]["interval_cycles"], report["bitfile"]["clock_mhz"]
        print_row(
            name,
            f"{clock_mhz * 1e6 / cycles:,.0f} at {clock_mhz:g} MHz",
            f"{cycles:,} ({estimate['interval_cycles']:,})",
            f"{utilization['luts']:,} ({estimate['luts'] / utilization['luts'] - 1:+.0%})",
            utilization["brams"],
            utilization["dsps"],
            f"{report['bitfile']['fmax_mhz']:.0f} MHz",
            f"{build_seconds:.1f} s",
            f"{rebuild_seconds:.1f} s, {build_seconds / rebuild_seconds:.0f}x",
        )


if __name__ == "__main__":
    main()
