"""A module as an exported program, and as an ONNX file under onnxruntime."""

import torch
from torch.export import Dim


def exported(module, args):
    batch, length = Dim("batch"), Dim("length")
    flat = args[0].ndim == 2 and args[0].is_floating_point()
    shapes = [{0: batch} if flat else {0: batch, 1: length}] * len(args)
    return torch.export.export(module, args, dynamic_shapes=tuple(shapes))


def under_onnxruntime(program, names, folder):
    import onnxruntime

    path = folder / "module.onnx"
    torch.onnx.export(program, f=path, output_names=names, verbose=False)
    session = onnxruntime.InferenceSession(path)

    def run(*args):
        feed = {own.name: x.numpy() for own, x in zip(session.get_inputs(), args, strict=True)}
        return dict(zip(names, map(torch.from_numpy, session.run(names, feed)), strict=True))

    return run
