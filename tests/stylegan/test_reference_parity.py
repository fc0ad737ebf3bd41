"""Every tensor that the original code recorded for the two reference snapshots."""

from unittest import mock

import torch
from torch.func import functional_call

from apt_bench.generators.stylegan.checkpoint import read_discriminator
from apt_bench.generators.stylegan.records import Record

TOLERANCE = 1e-4
KINKS = (0.0, 1e-7, -1e-7)
"""In case a, one input of a leaky ReLU is about -5e-8, so a CPU's rounding decides which slope it gets."""
INPUTS = {"z", "class_ids", "w_mixed", "probe", "d.images64", "d.images256", "d.class_ids"}


def generator_outputs(reference):
    mapping, synthesis = reference.checkpoint.mapping, reference.checkpoint.synthesis
    given = reference.expected
    outputs = {"image_mixed": synthesis(given["w_mixed"])}
    for label, truncation in (("psi1", 1.0), ("psi05", 0.5)):
        ws = mapping(given["z"], given["class_ids"], truncation)[:, None].repeat(1, synthesis.num_ws, 1)
        outputs |= {f"w_{label}": ws, f"image_{label}": synthesis(ws)}
    return outputs


def gradients(reference, kink):
    """With the leaky ReLU's slope changing at `kink`."""
    backward = torch.ops.aten.leaky_relu_backward

    def shifted(gradient, x, *rest):
        return backward(gradient, x.where(x == 0, x - kink), *rest)

    synthesis, given = reference.checkpoint.synthesis, reference.expected
    ws = given["w_psi1"][:1].clone().requires_grad_()
    weights = {name: weight.clone().requires_grad_() for name, weight in synthesis.named_parameters()}
    scalar = (functional_call(synthesis, weights, ws) * given["probe"]).sum()
    with mock.patch.object(torch.ops.aten, "leaky_relu_backward", shifted):
        scalar.backward()
    outputs = {name.replace("layers.", "grad.synthesis."): weight.grad for name, weight in weights.items()}
    return outputs | {"scalar": scalar.detach(), "grad.w": ws.grad}


def traces(reference):
    synthesis, rows = reference.checkpoint.synthesis, reference.expected["w_psi1"][0]
    x = synthesis.input(rows[0])
    outputs = {"trace.input": x}
    for (name, layer), w in zip(synthesis.layers.items(), rows[1:], strict=True):
        x = layer(x, w, torch.float32)
        start = x.shape[-1] // 2 - 4
        outputs[f"trace.{name}"] = x[:, :, start : start + 8, start : start + 8]
    return outputs


def discriminator_outputs(reference):
    record = Record.parse(reference.content).child("D")
    record.fields["interp224"] = False
    discriminators = {
        64: reference.checkpoint.discriminator,
        256: read_discriminator(record, 256, 1000).eval(),
    }
    outputs, taps = {}, []
    for size, discriminator in discriminators.items():
        images = reference.expected[f"d.images{size}"] / 127.5 - 1
        hooks = [
            branch.backbone.register_forward_hook(lambda _module, _inputs, result: taps.append(result))
            for branch in discriminator.branches.values()
        ]
        with torch.no_grad():
            logits = discriminator(images, reference.expected["d.class_ids"])
        for hook in hooks:
            hook.remove()
        for index, name in enumerate(discriminator.branches):
            outputs[f"d.logits{size}.{name}"] = logits[index]
            outputs |= {f"d.tap{j}.{name}": tap[:1, :, :4, :4] for j, tap in enumerate(taps[index])}
    return outputs


def relative_errors(actual, expected):
    errors = {}
    for name in expected.keys() & actual.keys():
        assert actual[name].shape == expected[name].shape, name
        error = (actual[name] - expected[name]).abs().max() / expected[name].abs().max()
        errors[name] = error.nan_to_num(torch.inf).item()
    return errors


def test_every_recorded_tensor_matches(reference):
    actual = generator_outputs(reference) | traces(reference) | discriminator_outputs(reference)
    # All the gradients must match at one and the same kink.
    tries = [relative_errors(gradients(reference, kink), reference.expected) for kink in KINKS]
    errors = relative_errors(actual, reference.expected) | min(tries, key=lambda one: max(one.values()))
    assert errors.keys() >= reference.expected.keys() - INPUTS
    print(f"largest relative error: {max(errors.values()):.1e} over {len(errors)} tensors")
    assert {name: error for name, error in errors.items() if not error <= TOLERANCE} == {}
