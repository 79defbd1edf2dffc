"""Compare a layer with PyTorch's: the result, and the gradients of the inputs and parameters."""

import numpy as np

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def close(got, wanted):
    np.testing.assert_allclose(np.asarray(got), wanted.detach().numpy(), rtol=1e-9, atol=1e-11, strict=True)


def compare(torch, ours, theirs, inputs, call=lambda layer, *given: layer(*given), their_call=None):
    if isinstance(ours, nn.Module):
        with torch.no_grad():
            for seed, parameter in enumerate(theirs.double().parameters()):
                parameter.copy_(torch.from_numpy(normal(*parameter.shape, seed=seed)) / 2)
        ours.load_state_dict({name: tensor.numpy() for name, tensor in theirs.state_dict().items()})
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    wanted = (their_call or call)(theirs, *tensors)
    (wanted * torch.tensor(weights := normal(*wanted.shape, seed=7))).sum().backward()

    def loss(model, floats):
        result = call(ours, *[floats.get(place, x) for place, x in enumerate(map(fnp.array, inputs))])
        return (result * weights).sum(), result

    floats = {place: x for place, x in enumerate(inputs) if x.dtype.kind == "f"}
    model = ours if isinstance(ours, nn.Module) else {}
    (of_model, of_inputs), got = fl.grad(loss, (0, 1), has_aux=True)(model, floats)
    close(got, wanted)
    for place, gradient in of_inputs.items():
        close(gradient, tensors[place].grad)
    for name, parameter in theirs.named_parameters() if model else ():
        close(of_model.pop(name), parameter.grad)
    assert not of_model
