"""Compares the C simulation's single-threaded throughput with onnxruntime's, whose optimizations are enabled."""

import logging

import bitkiln  # must be imported first, because it disables onnxruntime's telemetry

# isort: split
import numpy as np
import onnx
import onnxruntime
from common import enter_empty_project, load_inputs, measure_seconds_per_call, parse_arguments, print_header, print_row
from networks import UNTUNED_NETWORKS, SequentialBuilder, quantize_to_int8

BATCH_SIZE = 256


def create_session(model):
    """Make the batch dimension of ``model`` dynamic, in place, and return a single-threaded session for it."""
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def create_runner(session, inputs):
    """Return a function that runs ``session`` on ``inputs``, one sample at a time if the model cannot be batched."""
    feeds, row_count = {value.name: x for value, x in zip(session.get_inputs(), inputs, strict=True)}, len(inputs[0])
    try:
        if all(len(y) == row_count for y in session.run(None, feeds)):
            return lambda: session.run(None, feeds)
    except Exception:  # onnxruntime's exceptions have no common base class
        pass
    row_feeds = [{name: x[index : index + 1] for name, x in feeds.items()} for index in range(row_count)]
    return lambda: [session.run(None, feed) for feed in row_feeds]


def create_float_cnv():
    """Return a float model with the topology of FINN's CNV."""
    network = SequentialBuilder(3, 32, 32)
    for input_channels, channels in ((3, 64), (64, 128)):
        network.add_conv(input_channels, channels, 3, 3).add_conv(channels, channels, 3, 3)
        network.add_node("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
    network.add_conv(128, 256, 3, 3).add_conv(256, 256, 3, 3)
    return network.add_node("Flatten").add_dense_layers(256, 512, 512, 10).to_model()


def compare_throughput(name, source, sessions, inputs):
    """Print a table row that compares bitkiln's build of ``source`` with the fastest of ``sessions``."""
    design, cells = bitkiln.build(source), []
    for batch_size in (1, BATCH_SIZE):
        batch = [x[:batch_size] for x in inputs]
        argument = batch if len(batch) > 1 else batch[0]
        seconds, *baseline_seconds = measure_seconds_per_call(
            lambda x=argument: design.predict(x, threads=1), *(create_runner(session, batch) for session in sessions)
        )
        cells += [f"{batch_size / seconds:,.0f}", f"{min(baseline_seconds) / seconds:.2f}x"]
    row_count = max(int(0.1 * BATCH_SIZE / seconds), 512)  # at least 0.1 s on one thread
    large_batch = [np.resize(x, (row_count, *x.shape[1:])) for x in inputs]
    one_thread_seconds, two_thread_seconds = measure_seconds_per_call(
        lambda: design.predict(large_batch, threads=1), lambda: design.predict(large_batch, threads=2)
    )
    print_row(name, *cells, f"{one_thread_seconds / two_thread_seconds:.2f}x")


def main():
    models_directory, names = parse_arguments(__doc__)
    logging.disable(logging.WARNING)
    print_header("model", "samples/s, batch 1", "speedup", f"samples/s, batch {BATCH_SIZE}", "speedup", "two threads")
    with enter_empty_project():
        for directory in sorted(path.parent for path in models_directory.glob("*/test.npz")):
            name, model_path = directory.name, directory / "model.onnx"
            if not model_path.exists() or (names and name not in names):
                continue
            model = onnx.load(model_path)
            if name == "cnv_2w2a":
                inputs = load_inputs(directory, BATCH_SIZE)
                baselines = create_float_cnv(), quantize_to_int8(create_float_cnv(), inputs[0])
                compare_throughput(name, model_path, list(map(create_session, baselines)), inputs)
            elif not any(node.domain for node in model.graph.node):
                compare_throughput(name, model_path, [create_session(model)], load_inputs(directory, BATCH_SIZE))
        for name, create_network in UNTUNED_NETWORKS.items():
            if not names or name in names:
                network = create_network()
                x = network.generate_inputs(BATCH_SIZE)
                models = {name: network.to_model(), f"{name}, int8": quantize_to_int8(network.to_model(), x)}
                for label, model in models.items():
                    compare_throughput(label, model, [create_session(model)], [x])


if __name__ == "__main__":
    main()
