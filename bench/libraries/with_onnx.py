"""ONNX Runtime: one fused, time-major node."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import minigrad as mg
from bench import cases

GATE_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}


def _session(name, weights, inputs, outputs):
    """`inputs` names the node's inputs that follow the weights, and `outputs` its outputs; "" leaves one out."""
    order, size = GATE_ORDER[name], weights["weight_hh"].shape[1]
    w = {key: value.reshape(len(order), -1)[order].reshape(1, *value.shape) for key, value in weights.items()}
    constants = {"W": w["weight_ih"], "R": w["weight_hh"], "B": np.concatenate([w["bias_ih"], w["bias_hh"]], 1)}
    options = {"linear_before_reset": 1} if name == "GRU" else {}
    node = helper.make_node(name, ["X", *constants, *inputs], outputs, hidden_size=size, **options)

    def declared(names):
        return [helper.make_tensor_value_info(key, TensorProto.FLOAT, None) for key in names if key]

    initial = [numpy_helper.from_array(value, key) for key, value in constants.items()]
    graph = helper.make_graph([node], name, declared(["X", *inputs]), declared(outputs), initial)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = mg.get_num_threads()
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString(), settings)


def infer(case):
    session, x = _session(case.name, cases.weights(case), [], ["Y"]), cases.sequences(case)[0].swapaxes(0, 1).copy()
    return {"ONNX Runtime": lambda: (session.run(["Y"], {"X": x})[0][:, 0].swapaxes(0, 1),)}


def stream(case):
    session = _session("LSTM", cases.weights(case, "LSTM"), ["", "h", "c"], ["", "next_h", "next_c"])
    x = cases.normal(*case.shape[1:])[None]
    feed = {"X": x, "h": np.zeros_like(x), "c": np.zeros_like(x)}

    def run():
        feed["h"], feed["c"] = session.run(["next_h", "next_c"], feed)
        return feed["h"]

    return {"ONNX Runtime": run}
