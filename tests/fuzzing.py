"""Mutants of small models and saved files. Each must give a right result or a clear error.

`python tests/fuzzing.py onnx 0 1000` tries those seeds, and prints each fault. It runs in a process
of its own, so that a crash or a hang can be laid to a seed.
"""

import copy
import faulthandler
import json
import random
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import cache

import numpy as np
import onnx
from fuzzing_models import FUNCTIONS, onnx_models
from onnx import AttributeProto
from onnx_models import assert_same, run_reference

import mgrt
from mgrt.transforms.files import container

NUMBERS = [0, 1, -1, 2, -2, 3, 4, 5, 7, -7, 65, 2**31, 2**40, -(2**40), 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-9, 1e30, float("inf"), float("nan")]
MOST_WORK, MOST_BYTES, MOST_SECONDS = 10**8, 64 << 20, 120


def damaged(content, rng):
    content, at = bytearray(content), rng.randrange(len(content))
    match rng.randrange(6):
        case 0:
            del content[at : at + rng.choice([1, 8, len(content)])]
        case 1:
            content[at:at] = content[rng.randrange(len(content)) :][: rng.choice([1, 8])]
        case 2:
            content[at] = rng.randrange(256)
        case _:
            content[at] ^= 1 << rng.choice([0, 0, 1, 1, 2, rng.randrange(8)])
    return bytes(content)


# ONNX


def messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from messages(each)


def mutate_list(items, new, rng):
    at = rng.randrange(len(items)) if items else None
    match None if at is None else rng.randrange(6):
        case None | 0:
            items.append(new)
        case 1:
            del items[at]
        case _:
            items[at] = new


def mutate_tensor(tensor, rng):
    array = onnx.numpy_helper.to_array(tensor).copy()
    match rng.randrange(6) if array.size else 0:
        case 0:
            shapes = [(), (0,), (1,), (3,), (1, *array.shape), array.shape[1:], array.shape[::-1]]
            array = np.resize(array, rng.choice(shapes))
        case 1:
            array = array.astype(rng.choice(["?", "u1", "i4", "i8", "f2", "f4", "f8"]))
        case _:
            number = np.array(rng.choice(FLOATS if array.dtype.kind == "f" else NUMBERS))
            array.flat[rng.randrange(array.size)] = number.astype(array.dtype)
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def mutate_attribute(attribute, rng):
    match attribute.type if rng.randrange(8) else None:
        case AttributeProto.INT:
            attribute.i = rng.choice(NUMBERS)
        case AttributeProto.INTS:
            mutate_list(attribute.ints, rng.choice(NUMBERS), rng)
        case AttributeProto.FLOAT:
            attribute.f = rng.choice(FLOATS)
        case AttributeProto.STRING:
            attribute.s = damaged(attribute.s or b"?", rng)
        case _:
            value = rng.choice([1, 1.5, "text", [1, 2], [0.5], ["Tanh"]])
            attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, value))


def mutate_node(node, model, rng):
    nodes = [each for each in messages(model) if isinstance(each, onnx.NodeProto)]
    names = ["", *(name for each in nodes for name in (*each.input, *each.output))]
    donor = rng.choice(rng.choice(onnx_models())[0].graph.node)
    match rng.randrange(8):
        case 0:
            node.op_type = rng.choice([donor.op_type, rng.choice(operators())])
        case 1:
            mutate_list(node.output, rng.choice(["", "extra"]), rng)
        case 2:
            node.op_type = rng.choice(operators())
            del node.attribute[:]
        case 3:
            node.attribute.extend(donor.attribute[:1])
        case 4:
            del node.attribute[:1]
        case _:
            mutate_list(node.input, rng.choice(names), rng)


@cache
def operators():
    """Without those whose results are random."""
    names = {each.name for each in onnx.defs.get_all_schemas() if not each.domain}
    return sorted(name for name in names if not name.startswith(("Random", "Bernoulli")))


def mutate_model(model, feed, rng):
    kinds = (onnx.NodeProto, onnx.TensorProto, AttributeProto)
    match part := rng.choice(
        [each for each in messages(model) if isinstance(each, kinds)] + [*feed]
    ):
        case onnx.NodeProto() if rng.randrange(12) == 0:
            model.opset_import[0].version = rng.choice([-1, 7, 9, 11, 13, 17, 21, 2**40])
        case onnx.NodeProto():
            mutate_node(part, model, rng)
        case onnx.TensorProto():
            mutate_tensor(part, rng)
        case AttributeProto():
            mutate_attribute(part, rng)
        case str():
            tensor = onnx.numpy_helper.from_array(feed[part], part)
            mutate_tensor(tensor, rng)
            feed[part] = onnx.numpy_helper.to_array(tensor)
            declared = onnx.helper.make_tensor_value_info(part, tensor.data_type, tensor.dims)
            next(each for each in model.graph.input if each.name == part).CopyFrom(declared)


def try_onnx(rng):
    model, feed = copy.deepcopy(rng.choice(onnx_models()))
    in_bytes = rng.randrange(4) == 0
    for _ in range(0 if in_bytes else rng.choice([1, 1, 1, 2])):
        mutate_model(model, feed, rng)
    content = model.SerializeToString()
    content = damaged(content, rng) if in_bytes else content
    executable = mgrt.load(content)
    inputs = [feed.get(port.name, np.float32(0)) for port in executable.inputs]
    results = run(executable, inputs)
    if results is not None and inputs and inputs[0].ndim and rng.randrange(3) == 0:
        inputs[0] = np.concatenate([inputs[0], inputs[0]])  # which makes its first size symbolic
        results = run(executable, inputs)
    if results is None or (expected := second_opinion(content, inputs)) is None:
        return "ran"
    assert_same(results, expected, rtol=2e-2, atol=2e-2)
    return "agreed"


def second_opinion(content, inputs):
    """ONNX Runtime's results, for a model that is valid and has only moderate numbers."""
    model = onnx.load_model_from_string(content)
    try:
        for output in model.graph.output:
            output.ClearField("type")
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        onnx.checker.check_model(model)
        tensors = [each for each in messages(model) if isinstance(each, onnx.TensorProto)]
        numbers = [*inputs, *map(onnx.numpy_helper.to_array, tensors)]
        numbers += [[a.f, a.i, *a.ints] for a in messages(model) if isinstance(a, AttributeProto)]
        if not all(each.ndim for each in inputs):  # its NonZero of a scalar is not the spec's
            return None
        if not all((np.abs(np.asarray(each, float)) < 1000).all() for each in numbers):
            return None
        expected = reference_process().submit(run_reference, model, *inputs).result()
    except BrokenProcessPool:
        return reference_process.cache_clear()
    except Exception:
        return None
    return expected if all(np.isfinite(each).all() for each in expected) else None


@cache
def reference_process():
    """Apart, so that only mgrt can crash this one."""
    return ProcessPoolExecutor(1)


# Saved files


@cache
def saved_file(position):
    function, inputs = FUNCTIONS[position]
    return mgrt.compile(function).executable(*inputs).__reduce__()[1][0]


def places(item):
    """Each list or dict in a document, with each of its keys."""
    for key in range(len(item)) if isinstance(item, list) else item:
        if key not in ("location", "format_version"):
            yield item, key
            if isinstance(item[key], list | dict):
                yield from places(item[key])


def mutate_document(document, rng):
    everything = list(places(document))
    attributes = [at for item, key in everything if key == "attributes" for at in places(item[key])]
    wiring = [at for item, key in everything if key == "inputs" for at in places(item[key] or [])]
    wiring += [(item, key) for item, key in everything if key == "primitive"]
    item, key = rng.choice(rng.choice([everything, attributes, attributes, wiring]) or everything)
    old = item[key]
    match rng.randrange(8):
        case 0:
            del item[key]
        case 1:
            item[key] = rng.choice([None, True, 1.5, "text", [], {}, [old], {"size": 0}])
        case _ if type(old) is int:
            item[key] = rng.choice([old + 1, old - 1, old - 2, rng.choice(NUMBERS), 2**70])
        case _:
            alike = [a[k] for a, k in everything if k == key and type(a[k]) is type(old)]
            item[key] = copy.deepcopy(rng.choice(alike))


def resealed(content):
    """Damaged bytes, with the checksum that suits them."""
    opening = container._OPENING.match(content)
    if opening is None or opening[2] is None:
        return content
    before, after = container._around_checksum(content, opening)
    return b"".join([before, container._checksum(before, after), after])


def rewritten(content, edit):
    """The file with another document, and a checksum that matches."""
    document, arrays = container.unpack(content)
    del document["checksum"]
    edit(document)
    arrays = {name: np.frombuffer(data, np.uint8) for name, data in arrays.items()}
    return b"".join(container.pack(document, arrays))


def try_saved(rng):
    """No other program reads these, so the optimised result is compared with the plain one."""
    position = rng.randrange(len(FUNCTIONS))
    content, inputs = saved_file(position), FUNCTIONS[position][1]
    if rng.randrange(5) == 0:
        content = resealed(damaged(content, rng))
    else:
        content = rewritten(content, lambda document: mutate_document(document, rng))
    results = run(mgrt.load(content), inputs)
    if results is None:
        return "ran"
    assert_same(results, run(mgrt.load(content, opt_level=0), inputs), rtol=1e-3, atol=1e-3)
    return "agreed"


def run(executable, inputs):
    """None if it is valid, but too much work."""
    inputs = [np.array(each) for each in inputs]
    program = executable.prepare(*inputs).program
    if any(isinstance(step.work, int) and step.work > MOST_WORK for step in program.steps):
        return None
    return executable(*inputs)


def outcome(trial, seed):
    try:
        return trial(random.Random(seed))
    except Exception as error:
        # An index that is out of range is found by its operator, which the error then names.
        if isinstance(error, mgrt.Error) or getattr(error, "operator", None):
            return "refused"
        print(f"seed {seed}:", *traceback.format_exception(error, limit=-2), flush=True)
        return "faults"


def main(kind, first, count):
    warnings.simplefilter("ignore")
    faulthandler.enable()
    mgrt.env.set_memory_limit("host", MOST_BYTES)
    outcomes = Counter()
    for seed in range(int(first), int(first) + int(count)):
        print(f"trying seed {seed}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        outcomes[outcome({"onnx": try_onnx, "saved": try_saved}[kind], seed)] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
