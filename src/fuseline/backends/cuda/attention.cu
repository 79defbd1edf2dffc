// Attention and its gradient, a tile of scores at a time (Dao, 2023: FlashAttention-2). No atomics, so no run differs.
//
// A block owns ROWS rows of queries, or of keys, and walks over tiles of the others. Each warp has 16 of the rows. Of
// each 16 x 8 piece of a product, a lane holds two neighbouring columns of rows `lane / 4` and `lane / 4 + 8`, which
// is how tensor cores lay it out.
//
// A tile is copied to shared memory while the products with another one run.
//
// With DROPPED, each kernel draws the mask of its tile again from the random state, so that is not stored either.

constexpr int ROWS = THREADS / 2;
constexpr int PITCH = WIDTH + PACK;  // The padding puts eight rows in different banks.

struct __align__(16) Tile { Element at[ROWS][PITCH]; };
struct Logs { float top, rest; };
typedef float Scores[ROWS / 8][4];
typedef float Features[WIDTH / 8][4];

INLINE int lane() { return threadIdx.x % 32; }
INLINE int first_row() { return threadIdx.x / 32 * 16; }
INLINE int row_of(int i) { return first_row() + lane() / 4 + i / 2 * 8; }
INLINE int column_of(int piece, int i) { return 8 * piece + lane() % 4 * 2 + i % 2; }

// The first word of Threefry-2x32, as numpy/random/_bits.py draws it for an element at this position.
INLINE unsigned random_word(const unsigned (&state)[3], unsigned long long position) {
    const unsigned keys[3] = {state[0], state[1], state[0] ^ state[1] ^ 0x1BD11BDA};
    constexpr int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    unsigned a = unsigned(position) + keys[0], b = state[2] + unsigned(position >> 32) + keys[1];
    UNROLLED for (int group = 1; group < 6; group++) {
        UNROLLED for (int n = 0; n < 4; n++) {
            const int by = rotations[(group - 1) % 2][n];
            a += b, b = (b << by | b >> (32 - by)) ^ a;
        }
        a += keys[group % 3], b += keys[(group + 1) % 3] + group;
    }
    return a;
}

INLINE float if_kept(unsigned kept, int piece, int i, float x) { return !DROPPED || kept >> (4 * piece + i) & 1 ? x : 0; }

#ifndef EMULATED
#if ARCHITECTURE >= 80
// It writes zeros, and reads nothing, unless the pack is `inside`.
INLINE void start_copy(void* to, const void* from, bool inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(inside ? 16 : 0) : "memory");
}
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
INLINE void start_copy(void* to, const void* from, bool inside) { *(Pack*)to = inside ? *(const Pack*)from : Pack{}; }
INLINE void finish_copies() {}
#endif

// It gives 0 for a subnormal, which is nothing beside a row's largest share. That saves `exp2f` three instructions.
INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#endif

// Afterwards every tile that was asked for is there, and no thread still reads what it read before.
INLINE void await_tiles() {
    finish_copies();
    __syncthreads();
}

#if ARCHITECTURE >= 80
#ifndef EMULATED
INLINE void load_pieces(unsigned (&r)[4], const Element* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"((unsigned)__cvta_generic_to_shared(row)) : "memory");
}
#endif

#ifdef HALF
#ifndef EMULATED
INLINE void load_transposed(unsigned (&r)[4], const Element* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"((unsigned)__cvta_generic_to_shared(row)) : "memory");
}
INLINE void multiply(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
INLINE unsigned rounded(float low, float high) {
    unsigned pair;
    asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

// total += p @ other
INLINE void mix(Features& total, const Scores& p, const Tile& other) {
    UNROLLED for (int k = 0; k < ROWS / 8; k += 2) {
        const unsigned a[4] = {rounded(p[k][0], p[k][1]), rounded(p[k][2], p[k][3]),
                               rounded(p[k + 1][0], p[k + 1][1]), rounded(p[k + 1][2], p[k + 1][3])};
        UNROLLED for (int n = 0; n < WIDTH / 8; n += 2) {
            unsigned b[4];
            load_transposed(b, &other.at[8 * k + lane() % 16][8 * n + lane() / 16 * 8]);
            multiply(total[n], a, b[0], b[1]);
            multiply(total[n + 1], a, b[2], b[3]);
        }
    }
}

#else
#ifndef EMULATED
// It reads 11 bits of each factor, and rounds its sums towards zero.
INLINE void multiply_roughly(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif

INLINE unsigned bits(float x) { return __float_as_int(x); }

// A float32 is the sum of two such factors. Three of the four products of parts are as accurate as float32 is, so long
// as the tensor cores add only a few of them (Ootomo and Yokota, 2022).
template <int COUNT> struct Parts {
    unsigned high[COUNT], low[COUNT];
    __device__ Parts(const unsigned (&words)[COUNT]) {
        UNROLLED for (int i = 0; i < COUNT; i++) {
            high[i] = words[i] + 0x1000 & 0xffffe000;
            low[i] = __float_as_int(__int_as_float(words[i]) - __int_as_float(high[i]));
        }
    }
};

INLINE void multiply(float (&large)[4], float (&small)[4], const Parts<4>& a, const Parts<2>& b) {
    multiply_roughly(small, a.low, b.high[0], b.high[1]);
    multiply_roughly(small, a.high, b.low[0], b.low[1]);
    multiply_roughly(large, a.high, b.high[0], b.high[1]);
}

// total += p @ other. The inner axis is taken in the order in which the lanes hold `p`.
INLINE void mix(Features& total, const Scores& p, const Tile& other) {
    constexpr int AT_ONCE = WIDTH % 64 == 0 ? 8 : WIDTH % 32 == 0 ? 4 : 2;
    UNROLLED for (int first = 0; first < WIDTH / 8; first += AT_ONCE) {
        float sums[AT_ONCE][4] = {};
        UNROLLED for (int k = 0; k < ROWS / 8; k++) {
            const Parts<4> a({bits(p[k][0]), bits(p[k][2]), bits(p[k][1]), bits(p[k][3])});
            UNROLLED for (int n = 0; n < AT_ONCE; n++) {
                const float* b = &other.at[column_of(k, 0)][8 * (first + n) + lane() / 4];
                multiply(sums[n], sums[n], a, Parts<2>({bits(b[0]), bits(b[PITCH])}));
            }
        }
        UNROLLED for (int n = 0; n < AT_ONCE; n++) UNROLLED for (int i = 0; i < 4; i++) total[first + n][i] += sums[n][i];
    }
}
#endif

// s = own @ other.T
INLINE void compare(Scores& s, const Tile& own, const Tile& other) {
    UNROLLED for (int n = 0; n < ROWS / 8; n++) s[n][0] = s[n][1] = s[n][2] = s[n][3] = 0;
    [[maybe_unused]] Scores small = {};
    UNROLLED for (int k = 0; k < WIDTH; k += 2 * PACK) {
        unsigned a[4], b[4];
        load_pieces(a, &own.at[first_row() + lane() % 16][k + lane() / 16 * PACK]);
        UNROLLED for (int n = 0; n < ROWS / 8; n += 2) {
            load_pieces(b, &other.at[8 * n + lane() % 8 + lane() / 16 * 8][k + lane() / 8 % 2 * PACK]);
#ifdef HALF
            UNROLLED for (int m = 0; m < 2; m++) multiply(s[n + m], a, b[2 * m], b[2 * m + 1]);
#else
            UNROLLED for (int m = 0; m < 2; m++) multiply(s[n + m], small[n + m], a, Parts<2>({b[2 * m], b[2 * m + 1]}));
#endif
        }
    }
    UNROLLED for (int n = 0; PACK == 4 && n < ROWS / 8; n++) UNROLLED for (int i = 0; i < 4; i++) s[n][i] += small[n][i];
}

#else
INLINE void compare(Scores& s, const Tile& own, const Tile& other) {
    UNROLLED for (int n = 0; n < ROWS / 8; n++) s[n][0] = s[n][1] = s[n][2] = s[n][3] = 0;
    for (int k = 0; k < WIDTH; k += 4) {
        const float4 a[2] = {*(const float4*)&own.at[row_of(0)][k], *(const float4*)&own.at[row_of(2)][k]};
        UNROLLED for (int n = 0; n < ROWS / 8; n++) UNROLLED for (int i = 0; i < 4; i++) {
            const float4 x = a[i / 2], y = *(const float4*)&other.at[column_of(n, i)][k];
            s[n][i] = fmaf(x.x, y.x, fmaf(x.y, y.y, fmaf(x.z, y.z, fmaf(x.w, y.w, s[n][i]))));
        }
    }
}

INLINE void mix(Features& total, const Scores& p, const Tile& other) {
    __shared__ float shares[ROWS][ROWS + 1];
    UNROLLED for (int n = 0; n < ROWS / 8; n++) UNROLLED for (int i = 0; i < 4; i++) shares[row_of(i)][column_of(n, i)] = p[n][i];
    __syncwarp();
    for (int k = 0; k < ROWS; k++) {
        const float a[2] = {shares[row_of(0)][k], shares[row_of(2)][k]};
        UNROLLED for (int n = 0; n < WIDTH / 8; n++) UNROLLED for (int i = 0; i < 4; i++)
            total[n][i] = fmaf(a[i / 2], other.at[k][column_of(n, i)], total[n][i]);
    }
    __syncwarp();
}
#endif

#ifdef HALF
INLINE void store_pair(Element* to, float low, float high) { *(unsigned*)to = rounded(low, high); }
#else
INLINE void store_pair(Element* to, float low, float high) { to[0] = low, to[1] = high; }
#endif

// One block's share of the work.
struct Work {
    const Arguments& given;
    int batch, head, first, start;
    unsigned state[3];

    // Under a causal mask the last queries have the most to do, so they go first.
    __device__ Work(const Arguments& given, int length, bool from_the_end) : given(given) {
        const int tiles = (length + ROWS - 1) / ROWS, tile = blockIdx.x % tiles, pair = blockIdx.x / tiles;
        batch = pair / given.heads, head = pair % given.heads, first = (from_the_end ? tiles - 1 - tile : tile) * ROWS;
        start = SHIFTED ? *given.at<int>(START) : 0;
        UNROLLED for (int n = 0; n < 3; n++) state[n] = DROPPED ? given.at<unsigned>(STATE)[n] : 0;
    }

    template <class T> __device__ T* row(int operand, int number) const { return given.at<T>(operand, batch, head, number); }

    // A bit for each of this lane's scores in the tile whose columns start at `from`: whether dropout keeps it.
    __device__ unsigned survivors(int from, bool transposed) const {
        const unsigned long long earlier = (unsigned long long)(batch * given.heads + head) * given.queries;
        unsigned kept = 0;
        _Pragma("unroll 1") for (int n = 0; DROPPED && n < ROWS / 8; n++) UNROLLED for (int i = 0; i < 4; i++) {
            const int own = first + row_of(i), other = from + column_of(n, i);
            const unsigned long long position = (earlier + (transposed ? other : own)) * given.keys + (transposed ? own : other);
            kept |= unsigned(random_word(state, given.skipped + position) >= given.threshold) << (4 * n + i);
        }
        return kept;
    }

    __device__ float boost() const { return DROPPED ? given.boost : 1; }

    // It is complete after `await_tiles`.
    __device__ void load(Tile& tile, int operand, int from, int length) const {
        constexpr int EACH = WIDTH / PACK;
        UNROLLED for (int iteration = 0; iteration < ROWS * EACH / THREADS; iteration++) {
            const int place = iteration * THREADS + threadIdx.x, r = place / EACH, c = place % EACH * PACK;
            const bool inside = from + r < length;
            start_copy(&tile.at[r][c], row<Element>(operand, inside ? from + r : 0) + c, inside);
        }
    }

    __device__ void store(int operand, const Features& total, int length, float upper, float lower) const {
        UNROLLED for (int i = 0; i < 4; i += 2) if (first + row_of(i) < length) {
            Element* to = row<Element>(operand, first + row_of(i));
            const float factor = i ? lower : upper;
            UNROLLED for (int n = 0; n < WIDTH / 8; n++) store_pair(to + column_of(n, 0), total[n][i] * factor, total[n][i + 1] * factor);
        }
    }

    // In base 2.
    __device__ float score(float product, int query, int key) const {
        const bool outside = query >= given.queries || key >= given.keys;
        // With no branch around them, a tile's loads all wait at once.
        const char* line = row<char>(BIAS, query < given.queries ? query : 0);
        const float bias = BIASED ? *(const float*)(line + (key < given.keys ? key : 0) * given.layout[BIAS].column) : 0;
        // A bias of the lowest float is finite, and must stay so.
        const float biased = fmaf(product, given.scale, bias < -2e38f ? -2e38f : bias) * LOG2_E;
        const bool hidden = outside | (CAUSAL && key - start > query) | (bias == -INFINITE);
        return hidden ? -INFINITE : BIASED ? biased : product * (given.scale * LOG2_E);
    }

    // From the products of the tile whose columns start at `from`. Most tiles have nothing to mask.
    __device__ void score(Scores& s, int from, bool transposed) const {
        const int query = transposed ? from : first, key = transposed ? first : from;
        if (BIASED || query > given.queries - ROWS || key > given.keys - ROWS || (CAUSAL && key + ROWS - 1 - start > query)) {
            UNROLLED for (int n = 0; n < ROWS / 8; n++) UNROLLED for (int i = 0; i < 4; i++) {
                const int own = first + row_of(i), other = from + column_of(n, i);
                s[n][i] = score(s[n][i], transposed ? other : own, transposed ? own : other);
            }
        } else {
            UNROLLED for (int n = 0; n < ROWS / 8; n++) UNROLLED for (int i = 0; i < 4; i++) s[n][i] *= given.scale * LOG2_E;
        }
    }

    __device__ int keys_seen() const { return CAUSAL && start < given.keys - first - ROWS ? start + first + ROWS : given.keys; }
};

constexpr bool LIGHT = ARCHITECTURE >= 90 && sizeof(Element) == 2 && WIDTH <= 64 && !BIASED;

#if !BACKWARD
// Blocks on a multiprocessor, or 0 for ptxas's choice, which here just misses four, or with dropout spills to reach it.
// In float32 it would save registers by making each product wait for the last.
constexpr int RESIDENT = LIGHT ? 4 - DROPPED : DROPPED || sizeof(Element) == 4;

// LOGS gets the logarithm of each row's total in two terms, since a large bias would swallow the second.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) forward(const Arguments given) {
    __shared__ Tile queries, keys, values;
    const Work work(given, given.queries, true);
    Features total = {};
    float top[2] = {-INFINITE, -INFINITE}, sum[2] = {};
    work.load(queries, QUERY, work.first, given.queries);
    work.load(keys, KEY, 0, given.keys);
    await_tiles();
    for (int from = 0; from < work.keys_seen(); from += ROWS) {
        work.load(values, VALUE, from, given.keys);
        const unsigned kept = work.survivors(from, false);
        Scores s;
        compare(s, queries, keys);
        await_tiles();
        if (from + ROWS < work.keys_seen()) work.load(keys, KEY, from + ROWS, given.keys);
        work.score(s, from, false);
        float peak[2] = {top[0], top[1]}, shrink[2];
        UNROLLED for (int n = 0; n < ROWS / 8; n++) UNROLLED for (int i = 0; i < 4; i++) peak[i / 2] = fmaxf(peak[i / 2], s[n][i]);
        UNROLLED for (int r = 0; r < 2; r++) {
            UNROLLED for (int gap = 1; gap < 4; gap *= 2) peak[r] = fmaxf(peak[r], __shfl_xor_sync(~0u, peak[r], gap));
            const float before = top[r];
            top[r] = peak[r], peak[r] = peak[r] == -INFINITE ? 0 : peak[r];
            shrink[r] = power_of_two(before - peak[r]), sum[r] *= shrink[r];
        }
        UNROLLED for (int n = 0; n < ROWS / 8; n++) UNROLLED for (int i = 0; i < 4; i++) {
            const float power = power_of_two(s[n][i] - peak[i / 2]);
            sum[i / 2] += power, s[n][i] = if_kept(kept, n, i, power);
        }
        UNROLLED for (int n = 0; n < WIDTH / 8; n++) UNROLLED for (int i = 0; i < 4; i++) total[n][i] *= shrink[i / 2];
        mix(total, s, values);
        await_tiles();
    }
    UNROLLED for (int r = 0; r < 2; r++) {
        UNROLLED for (int gap = 1; gap < 4; gap *= 2) sum[r] += __shfl_xor_sync(~0u, sum[r], gap);
        const int query = work.first + row_of(2 * r);
        if (query < given.queries && lane() % 4 == 0)
            *work.row<Logs>(LOGS, query) = sum[r] == 0 ? Logs{} : Logs{top[r], log2f(sum[r])};
        sum[r] = sum[r] == 0 && !NAN_IF_BLIND ? 0 : work.boost() / sum[r];
    }
    work.store(OUT, total, given.queries, sum[0], sum[1]);
}

#else
constexpr int RESIDENT = LIGHT && !DROPPED ? 3 : 0;  // ptxas's choice just misses three.

INLINE float share_of(float score, Logs logs) { return power_of_two(score - logs.top - logs.rest); }

// A row's sum of the result times its gradient, in each of the row's four lanes.
INLINE float delta_of(const Work& work, int query) {
    float sum = 0;
    for (int c = lane() % 4 * PACK; c < WIDTH && query < work.given.queries; c += 4 * PACK) {
        const Pack a = *(const Pack*)(work.row<Element>(OUT, query) + c), b = *(const Pack*)(work.row<Element>(D_OUT, query) + c);
        UNROLLED for (int i = 0; i < PACK; i++) sum = fmaf(element(a, i), element(b, i), sum);
    }
    UNROLLED for (int gap = 1; gap < 4; gap *= 2) sum += __shfl_xor_sync(~0u, sum, gap);
    return sum;
}

// It also leaves those sums in DELTA, for `of_keys`.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) of_queries(const Arguments given) {
    __shared__ Tile queries, gradients, keys, values;
    const Work work(given, given.queries, true);
    Features total = {};
    Logs logs[2] = {};
    float delta[2];
    work.load(queries, QUERY, work.first, given.queries);
    work.load(gradients, D_OUT, work.first, given.queries);
    work.load(values, VALUE, 0, given.keys);
    UNROLLED for (int r = 0; r < 2; r++) delta[r] = delta_of(work, work.first + row_of(2 * r));
    UNROLLED for (int r = 0; r < 2; r++) if (const int query = work.first + row_of(2 * r); query < given.queries) {
        logs[r] = *work.row<Logs>(LOGS, query);
        if (lane() % 4 == 0) *work.row<float>(DELTA, query) = delta[r];
    }
    await_tiles();
    for (int from = 0; from < work.keys_seen(); from += ROWS) {
        work.load(keys, KEY, from, given.keys);
        const unsigned kept = work.survivors(from, false);
        Scores s, slope;
        compare(slope, gradients, values);
        await_tiles();
        if (from + ROWS < work.keys_seen()) work.load(values, VALUE, from + ROWS, given.keys);
        compare(s, queries, keys);
        work.score(s, from, false);
        UNROLLED for (int n = 0; n < ROWS / 8; n++) UNROLLED for (int i = 0; i < 4; i++)
            slope[n][i] = share_of(s[n][i], logs[i / 2]) * (if_kept(kept, n, i, slope[n][i] * work.boost()) - delta[i / 2]);
        mix(total, slope, keys);
        await_tiles();
    }
    work.store(D_QUERY, total, given.queries, given.scale, given.scale);
}

// Its scores are transposed: a row is a key.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) of_keys(const Arguments given) {
    __shared__ Tile queries, gradients, keys, values;
    __shared__ Logs logs[ROWS];
    __shared__ float delta[ROWS];
    const Work work(given, given.keys, false);
    Features of_key = {}, of_value = {};
    work.load(keys, KEY, work.first, given.keys);
    work.load(values, VALUE, work.first, given.keys);
    const int earliest = CAUSAL && work.first > work.start ? work.first - work.start : 0;
    work.load(gradients, D_OUT, earliest, given.queries);
    await_tiles();
    for (int from = earliest; from < given.queries; from += ROWS) {
        work.load(queries, QUERY, from, given.queries);
        const int r = threadIdx.x;
        const bool inside = r < ROWS && from + r < given.queries;
        const Logs own_logs = inside ? *work.row<Logs>(LOGS, from + r) : Logs{};
        const float own_delta = inside ? *work.row<float>(DELTA, from + r) : 0;
        const unsigned kept = work.survivors(from, true);
        Scores s, slope;
        compare(slope, values, gradients);
        if (r < ROWS) logs[r] = own_logs, delta[r] = own_delta;
        await_tiles();
        compare(s, keys, queries);
        work.score(s, from, true);
        UNROLLED for (int n = 0; n < ROWS / 8; n++) UNROLLED for (int i = 0; i < 4; i++) {
            const int c = column_of(n, i);
            const float share = share_of(s[n][i], logs[c]);
            s[n][i] = if_kept(kept, n, i, share);
            slope[n][i] = share * (if_kept(kept, n, i, slope[n][i] * work.boost()) - delta[c]);
        }
        mix(of_value, s, gradients);
        __syncthreads();
        if (from + ROWS < given.queries) work.load(gradients, D_OUT, from + ROWS, given.queries);
        mix(of_key, slope, queries);
        await_tiles();
    }
    work.store(D_KEY, of_key, given.keys, given.scale, given.scale);
    work.store(D_VALUE, of_value, given.keys, work.boost(), work.boost());
}
#endif
