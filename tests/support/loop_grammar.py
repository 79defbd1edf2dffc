"""The grammar of random loop programs.

`$name` stands for a random choice from the rule of that name. With a digit, as in `$vector1`, it is the same choice
throughout one template. A rule maps a weight to the templates that each have that weight, separated by ` ¦ ` or by
lines. In a template, `⏎` starts a new line.

Results are the same bit for bit however a compiler orders a sum, because every rule keeps these invariants:

- Sums and products read only `w`, `z`, `W` and integer arrays, and those three hold small whole numbers, none negative.
- Anything else that may round differently goes to a variable named `approx...`, which nothing reads.
- A maximum or minimum of floats has 0.0 added, since NumPy leaves the sign of its zero open.
- `i` indexes an axis of extent `n`, and `j` one of extent `m`. No rule multiplies two integers that can both grow.
"""

import re


def _rule(weighted):
    rows = [(text, weight) for weight, texts in weighted.items() for text in re.split(r" ¦ |\n", texts)]
    return {text.strip().replace("⏎", "\n"): weight for text, weight in rows if text.strip()}


_EXPRESSIONS = {
    "tiny": {1: "1 ¦ 2 ¦ 3 ¦ 5"},
    "constant": {3: "0.5 ¦ 0.25 ¦ 0.1 ¦ 1.5 ¦ 2.0 ¦ (-0.75) ¦ 1.0 ¦ 0.3", 0.1: "0.0 ¦ (-0.0) ¦ 1e300 ¦ 1e-310"},
    "huge": {1: "2**31 ¦ 2**53 ¦ 2**62 ¦ (2**63 - 1) ¦ (-(2**63)) ¦ 2**64 ¦ 6364136223846793005"},
    "plus": {1: "+ ¦ -"},
    "op": {2: "+ ¦ - ¦ *"},
    "bitwise": {1: "& ¦ | ¦ ^"},
    "compare": {3: "< ¦ >", 1: "<= ¦ >= ¦ == ¦ !="},
    "dtype": {1: "np.bool_ ¦ np.int8 ¦ np.uint8 ¦ np.int32 ¦ np.int64 ¦ np.float32 ¦ np.float64"},
    "i": {30: "i", 3: "i - 1 ¦ 0 ¦ -1 ¦ (i + 1) % n ¦ n - 1 - i ¦ -i ¦ order[i] ¦ p % n", 0.3: "i + 1 ¦ 2 * i ¦ i - 9"},
    "j": {30: "j", 4: "j - 1 ¦ 0 ¦ -1 ¦ (j + step) % m", 0.3: "j + 1 ¦ i"},
    "slice": {3: ":i ¦ i: ¦ : i + 1 ¦ i + 1 : ¦ 1:-1", 1: "::2 ¦ ::-1 ¦ i::-1 ¦ i : i + 3 ¦ -i: ¦ i :: j + 1 ¦ j:i"},
    "small": {3: "i ¦ j ¦ step ¦ $tiny", 1: "n ¦ len(a) ¦ A.shape[1] ¦ (i - j) ¦ (step - 2)"},
    "int": {
        6: "$small ¦ p",
        2: "($int $plus $int) ¦ $int * $small ¦ ($int // $tiny) ¦ ($int % 7) ¦ int(k[$i])",
        0.5: """($int $bitwise $int) ¦ ($int >> $tiny) ¦ ($int << j) ¦ abs($int) ¦ (-$int) ¦ (~$int) ¦ ($int // -3)
            min($int, $int) ¦ max($int, $small) ¦ ($small ** $tiny) ¦ ($int if $test else $int) ¦ int($test)
            round(w[$i] / 2) ¦ int(w[$i] - 2.5) ¦ math.floor(w[$i] / -4) ¦ (i or $int) ¦ (j and $int) ¦ ($int % -5)
            sum(e * e for e in range($small)) ¦ math.gcd(p, 12) ¦ len(a[$slice])""",
        0.15: "($int // $small) ¦ ($int % $small) ¦ $huge ¦ int($float) ¦ round($float) ¦ (1 << $small)",
    },
    "integer": {
        3: "k[$i] ¦ q ¦ $small ¦ ($integer $op $integer % 9)",
        1: """k.sum() ¦ k[$slice].sum() ¦ np.argmax($vector) ¦ $vector.argmin() ¦ $mask.sum() ¦ np.count_nonzero($mask)
            (k[$i] // $small) ¦ (k[$i] % $small) ¦ (k[$i] << $tiny) ¦ (k @ k) ¦ table["count"][$i]""",
    },
    "typed": {
        3: "$dtype(i) ¦ $dtype(w[$i]) ¦ u[$i] ¦ h[$i] ¦ k[$i] ¦ flags[$i] ¦ np.int8(100) ¦ np.int32(2**30)",
    },
    "number": {3: "$typed ¦ $small ¦ $constant", 1: "True ¦ 100", 0.2: "300 ¦ (-1) ¦ $huge"},
    "float": {
        9: "x ¦ y ¦ $constant ¦ a[$i] ¦ b[$i] ¦ A[$i, $j]",
        7: "($float $op $float) ¦ $float * $constant",
        2: "v ¦ r[$j] ¦ row[$j] ¦ B[$i][$j] ¦ $small * $constant ¦ $reduced ¦ $float / (1.0 + abs($float))",
        0.6: """abs($float) ¦ (-$float) ¦ min($float, $float) ¦ max($float, $constant) ¦ float($float) ¦ float($int)
            ($float if $test else $float) ¦ math.sqrt(abs($float)) ¦ np.sqrt($float) ¦ ($float % 1.5) ¦ ($float // 2.0)
            h[$i] ¦ real[$i] ¦ table["mass"][$i] ¦ items[$i] ¦ params["rate"] ¦ blend($float, $float) ¦ $int / $tiny
            blend($float, share=$constant) ¦ first_above($vector, $constant) ¦ bodies[i % 3].energy ¦ place.dot(place)
            sum(e * $constant for e in items) ¦ max(e - $constant for e in a[:4]) ¦ min([abs(e) for e in items])""",
        0.2: "($float / $float) ¦ math.sqrt($float) ¦ ($small / $small) ¦ round($float, 2) ¦ peek('shared')",
    },
    "reduced": {
        2: "$wholes.sum() ¦ np.sum(w[$slice]) ¦ np.dot(w[$slice1], W[$slice1, $j]) ¦ ($wholes @ w) ¦ (W[$i] @ z)",
        1: """np.mean($wholes) ¦ np.linalg.norm($wholes) ¦ (np.max($vector) + 0.0) ¦ ($matrix.min() + 0.0) ¦ W.sum()
            np.abs($vector).max() ¦ w[$mask].sum() ¦ z[:4].prod() ¦ np.trace(W)""",
        0.2: "w[$slice].max()",
    },
    "test": {
        6: "$float $compare $float ¦ $int $compare $int ¦ $small % $tiny == 0",
        1: """($test and $test) ¦ ($test or $test) ¦ (not $test) ¦ $constant < $float <= $float ¦ 0 < i < n - 1
            flags[$i] ¦ $mask.any() ¦ np.all($mask) ¦ any(e > $constant for e in a[:5]) ¦ all(e < 9 for e in items)
            word[i % 20] == word[-j] ¦ word[$small] != "a" ¦ len(word) > $small
            i in (1, 3) ¦ math.isnan($float) ¦ $typed $compare $number ¦ $int $compare $float ¦ bool($float)""",
    },
    "wholes": {4: "w ¦ W[:, $j]", 1: "(w * w) ¦ (w + $tiny) ¦ w[::-1] ¦ (W @ z) ¦ W.sum(axis=1) ¦ W.max(1) ¦ w[order]"},
    "ab": {1: "a ¦ b"},
    "AB": {1: "A ¦ B"},
    "stored": {5: "a ¦ b", 1: "$AB[:, $j] ¦ $ab[::-1] ¦ real ¦ table['mass'] ¦ h"},
    "vector": {
        14: "a ¦ b",
        5: "($vector $op $vector) ¦ ($vector $op $float) ¦ ($constant * $vector) ¦ $stored",
        0.7: """$wholes ¦ ($vector / $vector) ¦ np.where($mask, $vector, $float) ¦ (np.clip($vector, -1, 2) + 0.0)
            np.roll($vector, $small) ¦ np.flip($vector) ¦ np.sqrt(np.abs($vector)) ¦ ($vector**2) ¦ (-$vector)
            (np.maximum($vector, $float) + 0.0) ¦ np.concatenate(($ab[i:], $ab[:i])) ¦ np.zeros(n) ¦ np.ones_like(a)
            (np.arange(n) * $constant) ¦ $vector.copy() ¦ k.astype(float) ¦ $vector[order] ¦ np.full(n, $float)
            $matrix.ravel()[:n] ¦ np.array([e * $constant for e in items]) ¦ blend($vector, $vector)
            ($vector * $mask) ¦ np.floor($vector) ¦ $matrix.T[$j] ¦ $vector.astype(np.float32)""",
    },
    "row": {
        4: "r ¦ row ¦ $AB[$i] ¦ $AB[$i, :] ¦ ($row $op $row) ¦ ($row * $float)",
        1: "z ¦ W.sum(axis=0) ¦ (w @ W) ¦ W.mean(0) ¦ (w[:i] @ W[:i]) ¦ ($matrix.max(axis=0) + 0.0)",
    },
    "matrix": {
        10: "A ¦ B",
        3: "($matrix $op $matrix) ¦ ($matrix $op $row) ¦ ($matrix * $float) ¦ ($matrix $op $vector[:, None])",
        0.7: """W ¦ np.outer($vector, $row) ¦ $matrix[::-1] ¦ np.roll($matrix, 1, axis=1) ¦ $matrix.T.copy().T
            ($matrix - W.sum(axis=1, keepdims=True)) ¦ (W @ (W.T @ W)) ¦ np.where($matrix > 0, $matrix, $row)
            $matrix.reshape(m, n).T ¦ np.stack([$vector] * m, axis=1) ¦ np.zeros((n, m))
            ($row[np.newaxis, :] * $ab.reshape(-1, 1)) ¦ np.flip($matrix, 1)""",
    },
    "mask": {4: "($vector $compare $float)", 1: "flags ¦ (~$mask) ¦ ($mask $bitwise $mask) ¦ (k % 2 == 0) ¦ (a < b)"},
    "element": {5: "$ab[$i] ¦ $AB[$i, $j]", 1: "$stored[$i] ¦ r[$j] ¦ row[$j] ¦ $AB[$i][$j] ¦ items[$i]"},
    "xy": {1: "x ¦ y"},
    "draw": {
        2: "np.random.rand() ¦ np.random.randn() ¦ rng.random() ¦ rng.normal() ¦ random.random()",
        1: """np.random.uniform(-1, 1) ¦ np.random.normal(0.0, 2.0) ¦ rng.uniform(0, 2) ¦ rng.exponential()
            random.uniform(-1, 1) ¦ random.gauss(0, 1) ¦ random.choice(items) ¦ rng.standard_normal()
            np.random.choice($vector) ¦ rng.choice(a[$mask]) ¦ rng.choice($small)
            np.random.exponential(2.0) ¦ rng.normal($float, $constant) ¦ np.random.normal($float, $small)""",
    },
    "drawn": {
        2: "np.random.randint(n) ¦ rng.integers(n) ¦ random.randrange(n) ¦ random.randint(0, n - 1)",
        0.4: "np.random.randint(0, n + 1) ¦ rng.integers(0, 5 - i) ¦ np.random.choice(n) ¦ rng.choice(order)",
    },
    "transcendental": {
        3: "math.sin ¦ math.cos ¦ math.tanh ¦ math.atan ¦ np.sin ¦ np.exp ¦ np.log ¦ np.tanh",
        1: "math.exp ¦ math.log ¦ math.acos",
    },
}

_STATEMENTS = {
    "simple": {
        14: "$scalars ¦ $elements ¦ $arrays",
        3: "$types ¦ $objects ¦ $selections ¦ $rebinding",
        2: "$draws ¦ $call_outs ¦ $sinks",
        0.5: "$faults",
    },
    "scalars": {
        5: "$xy = $float ¦ $xy $op= $float ¦ total += $float ¦ p = $int ¦ p $plus= $int",
        1: """x, y = y, $float ¦ q = $integer ¦ q += $integer ¦ total += $integer ¦ p, q = divmod($int, $tiny)
            p = (p * 6364136223846793005 + 1) % 2**64 ¦ p = p * $tiny + $huge ¦ p *= 1000003 ¦ x = y = $float
            x, y = divmod($float, 1.5) ¦ p += int($test) ¦ found = $test ¦ p = p // 2 if p % 2 == 0 else 3 * p + 1""",
    },
    "elements": {
        9: "$element = $float ¦ $element $op= $float",
        1: """k[$i] = $integer ¦ k[$i] += $small ¦ w[$i] = $int % 7 ¦ W[$i, $j] = $integer % 5 ¦ flags[$i] = $test
            $element1, $element2 = $element2, $element1 ¦ $element, $xy, $element = $float, $float, $float
            $element = $xy = $float ¦ u[$i] += $tiny * 40 ¦ k[$i] = w[$i] * $constant ¦ table["count"][$i] += 1
            table[$i]["mass"] = $float ¦ $element /= $float ¦ $element = $int""",
    },
    "arrays": {
        4: """$stored[:] = $vector ¦ $ab $op= $vector ¦ $ab[$slice1] = $vector[$slice1] ¦ $AB[$i] = $row
            $stored[$slice1] $op= $float * $vector[$slice1] ¦ $AB[:, $j] $op= $vector ¦ $AB $op= $matrix""",
        1: """$ab1[1:] = $ab1[:-1] ¦ $ab[:-1] $op= $ab[1:] ¦ $ab1[:] = $ab1[::-1] ¦ $stored[$slice] = $float
            $ab[1:-1] = 0.5 * ($ab1[2:] + $ab1[:-2]) ¦ $AB1[$i] $op= $AB1[$i] * $float ¦ $AB1 -= $AB1[$i]
            $AB[1:-1, 1:-1] = 0.25 * ($AB1[2:, 1:-1] + $AB1[:-2, 1:-1] + $AB1[1:-1, 2:] + $AB1[1:-1, :-2])
            A[i + 1 :, j:] -= np.outer(A[i + 1 :, j], A[i, j:]) ¦ $AB[$slice1, :j] = $matrix[$slice1, :j]
            np.add($vector, $vector, out=$stored) ¦ np.multiply($matrix, $float, out=$AB) ¦ $AB[...] = $row
            $AB.T[$j] = $vector ¦ $AB.ravel()[$slice] = $float ¦ $AB.reshape(-1)[i] += $float ¦ $ab /= $float
            axpy($constant, $stored, $stored) ¦ shift($ab, $ab) ¦ k += k[::-1] ¦ k //= $tiny ¦ u *= 3 ¦ $ab.fill($float)
            w[:] = ($wholes + i) % 7 ¦ z[:] = (w @ W) % 5 ¦ A[$i1], A[$i2] = A[$i2], A[$i1] ¦ row $op= $float""",
    },
    "rebinding": {
        3: "$ab = $vector ¦ $AB = $matrix ¦ a, b = b, a ¦ A, B = B, A ¦ r = $row ¦ row = $AB[$i]",
        1: """part = $vector[$slice] ¦ part = $matrix[$slice, ::-1].T ¦ part = np.array([$float, $float, $int])
            part = np.stack(($vector, $vector)) ¦ part = np.zeros($small + 2) ¦ part = np.argmax($matrix, axis=0)
            part = W.sum(axis=0, keepdims=True) ¦ grown = np.concatenate((grown[-20:], [$float])) ¦ grown = grown[1:]
            part = $wholes.astype($dtype) ¦ part = np.arange(i, n) ¦ part = u $op $number ¦ part = h * $number""",
    },
    "selections": {
        1: """$ab[$mask] = $float ¦ $ab[$mask1] = $vector[$mask1] ¦ $ab[$mask] $op= $float ¦ $ab[order] = $vector
            $ab[k % n] += $float ¦ part = $vector[$mask] ¦ $AB[$mask] = $row ¦ $AB1[$AB1 > $float] = $constant
            $AB[[i, 0]] = $AB[[0, i]] ¦ part = $AB[order, k % m] ¦ flags = $mask ¦ part = np.nonzero($mask)[0]
            grown = grown[grown > $float] ¦ order = order[order] ¦ $AB[order[:i], $j] = $float""",
    },
    "types": {
        3: "s = $typed $op $number ¦ s = s $plus $number ¦ s += $typed ¦ s = $number * $typed",
        1: """s = $typed / $number ¦ s = $typed // $number ¦ s = $typed % $number ¦ s = abs($typed) ¦ total += $typed
            s = max($typed, $small) ¦ s = $typed if $test else $constant ¦ s = u[$i] $bitwise $small ¦ s = 2 ** (1 - j)
            c = c * 1j + $small ¦ c = np.complex128(complex(i, j)) * (2 - 1j) ¦ c += $typed ¦ x = float(c.real)
            last = $vector if last is None else last + $vector ¦ last = None ¦ c = c.conjugate()
            if last is not None:⏎    $ab[:] = last⏎last = $vector.copy()
            if $test:⏎    late = $float⏎if step + i + j > 1:⏎    y = late""",
    },
    "objects": {
        1: """history.append($float) ¦ history.append(($small, $float)) ¦ history.append($vector.copy())
            history.append($AB[$i]) ¦ history.append($float)⏎x = history[-1] ¦ params["rate"] = $float
            counts[$small] = counts.get($small, 0) + 1 ¦ items = [e * $constant + $float for e in items]
            total = sum(k[e] * $small + $integer for e in range(n)) ¦ part = np.array([$float - e for e in a])
            part = [e + j for e in range(i) if e % 2] ¦ place = place + Vector($float, $float) * $constant
            place.left $op= $float ¦ place = -place ¦ bodies[i % 3].move($float) ¦ bodies[j % 3].speed = $float
            for body in bodies:⏎    body.move(dt=$constant)⏎    total += body.energy
            bump($float) ¦ bump($constant)⏎x = shared ¦ q = tick() ¦ x, y = ordered($float, $float)""",
    },
    "draws": {
        2: "$xy = $draw ¦ $element += $draw * $float ¦ $ab[$drawn] = $draw ¦ q = $drawn",
        1: """$ab += rng.normal(size=n) ¦ $ab = np.random.rand(n) ¦ x = $draw + 1 / (3 - $small) + $draw
            if $draw < 0.5:⏎    $elements
            a[i + 1], y = $draw, $draw""",
    },
    "call_outs": {
        1: """print(i, $float) ¦ print(f"{step}: {$xy:.3f} {p}") ¦ print($vector[:3]) ¦ label = f"{i}-{x}"
            $ab = np.sort($vector + 0.0) ¦ $ab[:] = np.cumsum($wholes) ¦ $xy = guarded($float, $small)
            poke("shared", $float)⏎y = shared ¦ poke("x", $constant) ¦ poke("b", a[::-1]) ¦ print(peek("i"), peek("x"))
            scribble($stored) ¦ $element = scribble($ab) + $float ¦ poke("shared", np.float32(i))⏎total += shared
            items = sorted(items, key=lambda e: -e) ¦ $xy = np.median($wholes) ¦ fail_if($small == 4)""",
    },
    "sinks": {
        3: "approx[$i] = $transcendental($float) ¦ approx_sum += abs($transcendental($float))",
        1: """approx[:] = np.exp(-np.abs($vector)) ¦ approx_last = np.sin($matrix) ¦ approx_last = abs($float) ** 1.5
            approx_last = np.abs($vector).astype(float).sum() ¦ approx_last = math.hypot($float, $float)
            approx_last = np.std($wholes) ¦ approx_last = abs(c) ¦ approx_last = math.atan2(w[$i], $constant)""",
    },
    "faults": {
        1: """k += $vector ¦ k /= 2 ¦ $ab[:i] = $ab[:2] ¦ $ab += $row ¦ part = $ab[$slice] + $ab[$slice] ¦ u[$i] = $int
            k[$i] = p * $huge ¦ a[i], b[i + 2], x = $float, $float, $float ¦ $ab[order + i] = $float ¦ x = a[i / 1]
            p = p // (2 - $small) ¦ assert $test ¦ x = params["rate" if i < 2 else "other"] ¦ x = items[i + 2]
            x = math.sqrt(2 - $small) ¦ x, y = a[: 2 + i] ¦ part = $ab[:: 2 - i] ¦ k[$i] = $float ¦ part = w @ W[i:]
            if $test:⏎    raise ValueError(i)
            if $ab[: i + 1] > 0:⏎    p += 1""",
    },
    # `$block` is a few statements, `$body` is the same in a loop, and `$counter` is a name for this loop alone.
    "branch": {
        5: "if $test:⏎    $block",
        3: "if $test:⏎    $block⏎else:⏎    $block",
        1: """if $test:⏎    $block⏎elif $test:⏎    $block⏎else:⏎    $block
            try:⏎    $block⏎    $faults⏎except $caught:⏎    errors += 1""",
        0.3: """try:⏎    $block⏎finally:⏎    errors += 1 ¦ with np.errstate(all="ignore"):⏎    $block
            with np.errstate(divide="ignore", invalid="ignore"):⏎    $block""",
    },
    "caught": {3: "Exception", 1: "(IndexError, ValueError) ¦ ArithmeticError"},
    "jump": {1: "if $test:⏎    break ¦ if $test:⏎    continue"},
    "return": {1: "if $test:⏎    return $float, i ¦ if $test:⏎    return $vector"},
    "rows": {
        10: "for i in range(n):",
        2: "for i in range(1, n - 1): ¦ for i in range(n - 1, -1, -1): ¦ for i, v in enumerate($vector):",
        1: """for i in range(0, n, 2): ¦ for i in reversed(range(n)): ¦ for v in $stored: ¦ for row in $matrix:
            for i, row in enumerate($AB): ¦ for v, y in zip(a, b): ¦ for v in items: ¦ for v in reversed($ab):
            for i, (v, row) in enumerate(zip($ab, $AB)): ¦ for i in order: ¦ for i in range(min(j, n), n):""",
    },
    "columns": {
        10: "for j in range(m):",
        1: """for j in range(min(i, m)): ¦ for j in range(i + 1, m): ¦ for j in range(m - 1, 0, -2): ¦ for v in $row:
            for j, v in enumerate(row): ¦ for j in range(A.shape[1]):
            for j, e in itertools.product(range(m), (1,)): ¦ for j, v in zip(range(m), r, strict=True):""",
    },
    "steps": {
        10: "for step in range(steps):",
        1: """for step in range(steps, 0, -1): ¦ for _ in range(3): ¦ for step in (0, 2, 5): ¦ for step in range(i % 4):
            for v in [0.5, x, y]: ¦ for step, v in enumerate((x, 2.0), 1): ¦ for s in (1, 2.5, np.float32(3)):""",
        0.3: "for step in range(0): ¦ for step in range(3, 1):",
    },
    "while": {
        2: """$counter = 0⏎while $counter < steps:⏎    $counter += 1  # keep⏎    $body
            $counter = 0⏎while $counter < steps and $test:⏎    $counter += 1  # keep⏎    $body""",
        1: "$counter = 40.0⏎while $counter > 1:⏎    $counter /= 2  # keep⏎    $body",
    },
    "layout": {6: ".reshape(n, m)", 1: ".reshape(m, n).T"},
    "first_b": {8: "np.arange(n) % 5 * 0.3 - 0.5", 1: "a ¦ a[::-1] ¦ A[:, 0] ¦ np.linspace(0, 2 * n - 1, 2 * n)[::2]"},
    "first_B": {8: "np.ones((n, m)) * $constant ¦ A * A - 1", 1: "A ¦ A[::-1]"},
}

RULES = {name: _rule(weighted) for name, weighted in (_EXPRESSIONS | _STATEMENTS).items()}

# The first value of each variable. A variable may use those before it.
VARIABLES = {
    "i": "0",
    "j": "0",
    "step": "0",
    "v": "1.0",
    "x": "$constant",
    "y": "np.float64($constant)",
    "p": "$tiny",
    "q": "$tiny",
    "s": "$dtype(1)",
    "c": "1 + 2j",
    "total": "0",
    "errors": "0",
    "last": "None",
    "part": "None",
    "found": "False",
    "label": "''",
    "word": "'gattaca' * 3",
    "a": "(np.arange(n) * $tiny % 7 - 2) * $constant",
    "A": "(np.arange(n * m) % 11 * 0.3 - 1)$layout",
    "b": "$first_b",
    "B": "$first_B",
    "r": "np.arange(m) * $constant",
    "row": "np.ones(m)",
    "w": "np.arange(n) * $tiny % 7 * 1.0",
    "z": "np.arange(m) % 3 + 1.0",
    "W": "(np.arange(n * m) % 5 * 1.0)$layout",
    "k": "np.arange(n) * $tiny % 11 - 3",
    "u": "(np.arange(n) * 37).astype(np.uint8)",
    "h": "(np.arange(n) * 0.1).astype(np.float32)",
    "flags": "np.arange(n) % 3 == 0",
    "order": "np.roll(np.arange(n), $tiny)",
    "grown": "np.arange(9) * 0.5",
    "real": "foreign[:n]",
    "table": "np.ones(n, dtype=[('mass', 'f8'), ('count', 'i4')])",
    "items": "[e * 0.25 - 1 for e in range(n)]",
    "history": "[]",
    "counts": "{}",
    "params": "{'rate': $constant}",
    "place": "Vector(1.0, $constant)",
    "bodies": "[Body(e * 0.5) for e in range(3)]",
    "approx": "np.zeros(n)",
    "approx_sum": "0.0",
    "approx_last": "0.0",
}

# What a program has at its top level if it uses the name. A definition may use those before it.
DEFINITIONS = {
    "math": "import math",
    "itertools": "import itertools",
    "random": "import random",
    "threading": "import threading",
    "contextlib": "import contextlib",
    "rng": "rng = np.random.default_rng(7)",
    "shared": "shared = 0.5",
    "bump": "def bump(amount):\n    global shared\n    shared = shared * 0.5 + amount",
    "blend": "def blend(one, other=1.0, *, share=0.25):\n    return one * share + other * (1 - share)",
    "ordered": "def ordered(one, other):\n    if one > other:\n        return other, one\n    return one, other",
    "axpy": "def axpy(scale, source, target):\n    target += scale * source",
    "shift": """
def shift(source, target):
    for e in range(1, min(len(source), 9)):
        target[e] = source[e - 1] * 0.5""",
    "first_above": """
def first_above(values, limit):
    for e in values[:9]:
        if e > limit:
            return e
    return -1.0""",
    "guarded": """
def guarded(top, bottom):
    with contextlib.suppress(OverflowError):
        try:
            return (lambda e: float(e) / int(bottom))(top)
        except ZeroDivisionError:
            return 0.0""",
    "tick": """
def ticker(ticks):
    def advance():
        nonlocal ticks
        ticks += 1
        return ticks
    return advance
tick = ticker(0)""",
    "Vector": """
class Vector:
    def __init__(self, left, right):
        self.left, self.right = left, right
    def __add__(self, other):
        return Vector(self.left + other.left, self.right + other.right)
    def __mul__(self, scale):
        return Vector(self.left * scale, self.right * scale)
    def __neg__(self):
        return self * -1.0
    def dot(self, other):
        return self.left * other.left + self.right * other.right""",
    "Body": """
class Body:
    def __init__(self, speed):
        self.speed, self.position = speed, np.zeros(2)
    def move(self, dt=0.1):
        self.position += self.speed * dt
        self.speed -= self.position[0] * dt
    @property
    def energy(self):
        return 0.5 * self.speed * self.speed""",
}

# Where the loops stand. In a class, the variables become attributes.
_MODEL = "class Model:⏎    def __init__(self):⏎        $setup⏎    def run(self):⏎        $loops⏎"
PLACES = _rule(
    {
        10: "$setup⏎$loops",
        7: "def run($names):⏎    $loops⏎    return $results⏎$setup⏎result = run($names)",
        2: """def run():⏎    global $names⏎    $loops⏎$setup⏎result = run()
            def run($names):⏎    $loops⏎    return $results⏎$setup⏎result = run($names)⏎$change⏎again = run($names)""",
        1.5: "def outer():⏎    $setup⏎    def run():⏎        nonlocal $names⏎        $loops⏎"
        "    return run(), $results⏎result = outer()",
        4: _MODEL + "model = Model()⏎result = model.run()",
    }
)
RULES["change"] = _rule({1: "b = a ¦ a = a.astype(np.float32) ¦ x = np.float32(2) ¦ A = A.T.copy().T ¦ p = 2**63 - 2"})

_WORKER = """\
def work(model):
    try:
        model.result = model.run()
    except ValueError:
        model.result = "ValueError"
    except Exception as error:
        model.result = type(error).__name__
models = [Model(), Model()]
"""
_TOGETHER = """\
threads = [threading.Thread(target=TARGET, args=(model,)) for model in models]
for thread in threads:  # keep
    thread.start()  # keep
for thread in threads:  # keep
    thread.join()  # keep
"""
_LOCKED = """\
lock, tally, sums = threading.Lock(), 0, np.zeros(3)
def count(model):
    global tally
    work(model)
    for e in range(40):
        with lock:
            tally += e
            sums[e % 3] += 1
"""
_STOPPED = """\
stop = False
def spin():
    spins = 0
    while not stop:
        spins += 1
    work(models[1])
thread = threading.Thread(target=spin, daemon=True)
thread.start()
try:  # keep
    work(models[0])
finally:
    stop = True  # keep
    thread.join()  # keep
"""
THREADED = [
    _MODEL.replace("⏎", "\n") + _WORKER + rest
    for rest in (_TOGETHER.replace("TARGET", "work"), _LOCKED + _TOGETHER.replace("TARGET", "count"), _STOPPED)
]
# Two threads that both used one of these would race.
RACY = re.compile(r"\b(random|rng|print|shared|bump|tick|peek|poke|real)\b")
