"""Build the error messages for tokens that the translator does not support."""

import re

from fuseline.kernels.raw.tokens import Token, Unreadable

HARDWARE = {
    r"__(shfl|ballot|match|reduce)\w*|__(any|all)(_sync)?|__activemask|__syncwarp": "a warp intrinsic",
    r"warpSize|\w*sub_group_\w+": "a property of warps",
    r"(__)?asm(__)?": "inline assembly",
    r"wmma|cooperative_groups": "a library for NVIDIA's hardware",
    r"(tex|surf)[123]D\w*|cuda(Texture|Surface)Object_t": "a texture",
}
_OTHERS = {
    r"template|typename": "a template",
    r"class|namespace|using|operator|new|delete|this|virtual|decltype|std|auto|::": "C++",
    r"(read|write|get)_image\w*|image[123]d\w*|sampler_t": "an image",
    r"__threadfence(_system)?": "a fence between groups",
    r"goto": "a jump",
    r"printf|assert": "output from a kernel",
    r"#.*": "a directive",
}


def category(token: Token) -> str | None:
    return next((what for pattern, what in (HARDWARE | _OTHERS).items() if re.fullmatch(pattern, token.text)), None)


def unsupported(token: Token) -> Unreadable:
    if what := category(token):
        return Unreadable(token, f"{token.text!r} is {what}, which is not translated")
    return Unreadable(token, f"{token.text!r} is not declared, or is a built-in that is not translated")
