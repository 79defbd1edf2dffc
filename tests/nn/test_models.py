"""The examples on real data and published weights."""

import os

import numpy as np
import pytest
import sklearn.datasets

import fuseline as fl

import digits
import gpt2
import resnet
import train_unet
from support import assert_same

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("error::fuseline.JitWarning")]
PROMPT = [464, 14162, 835, 284, 2193]


@pytest.fixture(scope="module")
def weights_of(need):
    def path(name):
        try:
            return resnet.file_of(name, "model.safetensors")
        except Exception as error:
            need(False, f"{name} from the Hugging Face hub ({type(error).__name__})")

    return path


@pytest.fixture
def defaults(device):
    fl.configure(min_gpu_elements=None, host_fallback="raise")


def test_digits(defaults):
    assert digits.train(10, progress=False)[1] >= 0.97


def test_unet(defaults):
    assert min(train_unet.train(4, size=24, progress=False)[1].values()) >= 0.7


@pytest.mark.parametrize("device", ["cpu", "opencl"], indirect=True)
def test_gpt2_gives_the_logits_and_tokens_of_transformers(torch, weights_of, defaults):
    from transformers import GPT2LMHeadModel

    weights_of(name := "distilbert/distilgpt2")
    ours, theirs, tokens = gpt2.pretrained(name), GPT2LMHeadModel.from_pretrained(name), torch.tensor([PROMPT])
    assert_same(ours(np.array([PROMPT], "i4")), theirs(tokens).logits.detach().numpy(), rtol=1e-5)
    wanted = theirs.generate(tokens, max_new_tokens=6, do_sample=False, pad_token_id=0)[0, len(PROMPT) :]
    assert list(gpt2.generate(ours, PROMPT, 6)) == wanted.tolist()


@pytest.mark.parametrize("device", ["cpu", "opencl"], indirect=True)
def test_resnet_gives_the_logits_of_pytorch(torch, weights_of, defaults):
    from safetensors.torch import load_file

    import torch_models

    theirs, path = torch_models.ResNet18().eval(), weights_of("timm/resnet18.a1_in1k")
    theirs.load_state_dict(load_file(path))
    photo = resnet.prepared(os.path.join(os.path.dirname(sklearn.datasets.__file__), "images", "china.jpg"))
    got = resnet.pretrained(path.parent)(photo)
    assert_same(got, theirs(torch.tensor(photo)).detach().numpy(), rtol=1e-5)
