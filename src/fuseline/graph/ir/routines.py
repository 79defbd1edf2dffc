"""A call of a back end's library for Fourier transforms, linear algebra, convolution or attention.

A back end that works on the host's memory takes NumPy's own functions, by names such as "linalg.solve", on any views.
Their last operand is a status, which becomes 1 where NumPy would raise LinAlgError and else 0.

Any other takes the routines below, on dense views. A matrix is stored by columns, so a stack of m x n matrices has
the shape (batch, n, m). `info` has an int32 for each matrix, which is 0 on success.

| Name | Reads | Writes | Meaning |
| --- | --- | --- | --- |
| fourier | source | result | Unscaled, on the inner axes of (outer, *lengths, inner), where outer or inner is 1 |
| fourier | | source, result | The same from complex to real numbers, which clobbers the source |
| lu | | a, pivots, info | LAPACK's getrf |
| lu_solve | a, pivots | b | getrs |
| cholesky | | a, info | potrf on the lower triangle; the other is clobbered |
| qr | | a, tau | geqrf |
| form_q | tau | a | orgqr |
| eigh | | a, values, info | syevd, with the option `vectors` |
| svd | | a, values, info, [u, vh] | gesvd, where m >= n |
| small_svd | | a, values, info, u, v | A full SVD of many matrices with sides up to SMALL_SIDE |

With `has_convolutions` it takes these too. Images are (batch, channels, one to three axes), and filters are (outputs,
the channels of one group, as many axes). All are dense from their storage's start, with their axes from slowest to
fastest in the option `order`. The others are stride, padding and dilation for each axis, and the setting `fast_math`.

| Name | Reads | Writes |
| --- | --- | --- |
| convolution | images, filters | result |
| convolution_to_images | the result's gradient, filters | the images' gradient |
| convolution_to_filters | images, the result's gradient | the filters' gradient |

A back end may have source for these. Arrays are (batch, heads, positions, features), with a multiple of FEATURES dense
features, and rows that start at multiples of ALIGNMENT bytes. The options are scale, causal, biased and shifted. With
`causal`, query i sees the keys up to i + start. The float32 `bias` is (batch, heads, queries, keys), with any strides.
A query that sees no key gives zeros, or NaN with `nan_if_blind`. With `dropped`, a share is zero if its random word
under `state` is below the option `threshold`, and is otherwise multiplied by `boost`. The words are those that
`nn.Dropout` draws for an array of the bias's shape, after the first `skipped`.

| Name | Reads | Writes |
| --- | --- | --- |
| attention | query, key, value, [bias], [start], [state] | out, logs: two float32 for each query |
| attention_backward | the same, out, logs, out's gradient | a spare float32 for each query, the three gradients |
| attention_decoding | query, key, value, [bias], [start] | out, partials, tickets, [keys, values, length, fits] |

Decoding is for few queries. Up to `parts` groups share each query's keys, and each has `features + 2` float32 in
`partials`. If there are several, or a cache, `tickets` has an int32 zero for each query and one more, and is left so.
With `boolean` the bias is a mask of bools. With `cached`, key and value have a position for each query. If those fit
into the dense `keys` and `values` at `length`, that is the start, they are put there, and it advances.
"""

from typing import Any, NamedTuple

from fuseline.graph.ir.view import View

SMALL_SIDE = 32
FEATURES, ALIGNMENT, MOST_PARTS = 16, 16, 16


class Routine(NamedTuple):
    name: str
    views: tuple[View, ...]
    reads: int  # so many operands come first and are only read
    options: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        operands = [f"{view.dtype}{list(view.shape)}" for view in self.views]
        return f"{self.name}({', '.join(operands + [f'{name}={value!r}' for name, value in self.options])})"
