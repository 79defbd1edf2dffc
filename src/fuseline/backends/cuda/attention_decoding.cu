// Attention for few queries, where the time goes in waiting for memory. So a thread asks for several keys and their
// values before it uses any, and a long row of scores is shared among blocks (Dao and others, 2023: Flash-Decoding).
//
// A block has one query and every `parts`th round of keys, and a subgroup of lanes has one key at a time. The last of a
// query's blocks to finish adds up their results, in the order of their numbers, so no run differs and none waits.
//
// With CACHED, KEY and VALUE are the new positions. They are read from there, and the cache only before them, so it
// does not matter when they are stored in it. The last block to have read LENGTH advances it.

constexpr int PACKS = WIDTH / PACK, WARPS = THREADS / 32;
constexpr int SUBGROUP = PACKS > 16 ? 32 : PACKS > 8 ? 16 : PACKS > 4 ? 8 : PACKS > 2 ? 4 : 2;
constexpr int SUBGROUPS = THREADS / SUBGROUP;
constexpr int EACH = (PACKS + SUBGROUP - 1) / SUBGROUP, DEPTH = 4 / EACH, ROUND = SUBGROUPS * DEPTH;

// A sum of weights and of weighted values, where a score of `top` weighs 1.
struct Partial { float top, sum, total; };

#ifndef HALF
INLINE Element narrowed(float x) { return x; }
#elif BFLOAT
INLINE Element narrowed(float x) {
    const unsigned bits = __float_as_int(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
INLINE Element narrowed(float x) {
    Element half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}
#endif

INLINE float weight(float score, float top) { return exp2f((score - (top == -INFINITE ? 0 : top)) * LOG2_E); }

template <int COUNT> INLINE Partial merged(const Partial (&parts)[COUNT]) {
    Partial all = {-INFINITE, 0, 0};
    UNROLLED for (int n = 0; n < COUNT; n++) all.top = fmaxf(all.top, parts[n].top);
    UNROLLED for (int n = 0; n < COUNT; n++) {
        const float factor = weight(parts[n].top, all.top);
        all.sum = fmaf(parts[n].sum, factor, all.sum), all.total = fmaf(parts[n].total, factor, all.total);
    }
    return all;
}

INLINE Element finished_from(Partial all) { return narrowed(all.sum == 0 && !NAN_IF_BLIND ? 0 : all.total / all.sum); }

// One subgroup's view of a head's rows: `first` is this lane's first pack in row 0.
struct Rows {
    Pack* first;
    long long step;

    __device__ Pack* operator[](int row) const { return (Pack*)((char*)first + row * step); }
};

// With no second bound, ptxas saves registers by putting off some loads until others have arrived.
extern "C" __global__ void __launch_bounds__(THREADS, 1) decode(const Arguments given) {
    __shared__ float tops[WARPS], sums[WARPS], totals[WARPS][WIDTH];
    __shared__ int length;
    __shared__ bool last;
    const int thread = threadIdx.x, subgroup = thread / SUBGROUP, member = thread % SUBGROUP;
    if (CACHED && thread == 0) length = *given.at<int>(LENGTH);
    int start = SHIFTED ? *given.at<int>(START) : 0;
    const unsigned row = blockIdx.x / given.parts, pair = row / given.queries;
    const int part = blockIdx.x % given.parts, query = row % given.queries, batch = pair / given.heads, head = pair % given.heads;
    const auto rows = [&](int operand) { return Rows{given.at<Pack>(operand, batch, head) + member, given.layout[operand].row}; };
    const auto exists = [&](int e) { return PACKS % SUBGROUP == 0 || e * SUBGROUP + member < PACKS; };
    const auto load = [&](Pack (&to)[EACH], const Pack* from, bool wanted) {
        UNROLLED for (int e = 0; e < EACH; e++) {
            to[e] = Pack{};
            if (wanted && exists(e)) to[e] = from[e * SUBGROUP];
        }
    };
    const Rows new_keys = rows(KEY), new_values = rows(VALUE);
    const Rows old_keys = {rows(KEYS).first, PACKS * 16}, old_values = {rows(VALUES).first, PACKS * 16};
    const bool stores = CACHED && part == 0 && subgroup == 0;
    Pack own[EACH], own_key[EACH], own_value[EACH];
    load(own, rows(QUERY)[query], true);
    load(own_key, new_keys[query], stores);
    load(own_value, new_values[query], stores);

    unsigned* const tickets = given.at<unsigned>(TICKETS);
    unsigned ticket = ~0u;
    if (CACHED) {
        __syncthreads();
        start = length;
        if (thread == THREADS - 1) ticket = atomicInc(tickets, gridDim.x - 1);
    }
    const bool fits = !CACHED || (start >= 0 && start <= given.keys - given.queries);
    const int seen = !fits ? 0 : CAUSAL && start < given.keys - query ? start + query + 1 : given.keys;

    float top = -INFINITE, sum = 0, total[EACH][PACK] = {};
    for (int from = part * ROUND; from < seen; from += given.parts * ROUND) {
        Pack keys[DEPTH][EACH], values[DEPTH][EACH];
        float scores[DEPTH];
        UNROLLED for (int d = 0; d < DEPTH; d++) {
            const int key = from + d * SUBGROUPS + subgroup;
            const bool old = CACHED && key < start;
            const int place = CACHED ? key - start : key;
            load(keys[d], old ? old_keys[key] : new_keys[place], key < seen);
            load(values[d], old ? old_values[key] : new_values[place], key < seen);
            scores[d] = key < seen ? 0 : -INFINITE;
            if (BIASED && key < seen) {
                const char* bias = given.at<char>(BIAS, batch, head, query) + key * given.layout[BIAS].column;
                scores[d] = !BOOLEAN ? *(const float*)bias : *bias ? 0 : -INFINITE;
            }
        }
        const float before = top;
        UNROLLED for (int d = 0; d < DEPTH; d++) {
            float product = 0;
            UNROLLED for (int e = 0; e < EACH; e++) UNROLLED for (int i = 0; i < PACK; i++)
                product = fmaf(element(own[e], i), element(keys[d][e], i), product);
            UNROLLED for (int gap = 1; gap < SUBGROUP; gap *= 2) product += __shfl_xor_sync(~0u, product, gap);
            scores[d] = scores[d] == -INFINITE ? scores[d] : fmaf(product, given.scale, scores[d]);
            top = fmaxf(top, scores[d]);
        }
        UNROLLED for (int gap = SUBGROUP; gap < 32; gap *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, gap));
        const float shrink = weight(before, top);
        sum *= shrink;
        UNROLLED for (int d = 0; d < DEPTH; d++) sum += scores[d] = weight(scores[d], top);
        UNROLLED for (int e = 0; e < EACH; e++) UNROLLED for (int i = 0; i < PACK; i++) {
            total[e][i] *= shrink;
            UNROLLED for (int d = 0; d < DEPTH; d++) total[e][i] = fmaf(scores[d], element(values[d][e], i), total[e][i]);
        }
    }
    UNROLLED for (int e = 0; e < EACH; e++) if (stores && fits && exists(e))
        old_keys[start + query][e * SUBGROUP] = own_key[e], old_values[start + query][e * SUBGROUP] = own_value[e];
    if (CACHED && ticket == gridDim.x - 1) *given.at<int>(LENGTH) = fits ? start + given.queries : start, *given.at<bool>(FITS) = fits;
    const int rounds = seen > 0 ? (seen - 1) / ROUND + 1 : 1, busy = rounds < given.parts ? rounds : given.parts;
    if (part >= busy) return;

    UNROLLED for (int gap = SUBGROUP; gap < 32; gap *= 2) {
        sum += __shfl_xor_sync(~0u, sum, gap);
        UNROLLED for (int e = 0; e < EACH; e++) UNROLLED for (int i = 0; i < PACK; i++) total[e][i] += __shfl_xor_sync(~0u, total[e][i], gap);
    }
    if (thread % 32 == 0) tops[thread / 32] = top, sums[thread / 32] = sum;
    UNROLLED for (int e = 0; e < EACH; e++) if (thread % 32 < SUBGROUP && exists(e))
        UNROLLED for (int i = 0; i < PACK; i++) totals[thread / 32][(e * SUBGROUP + member) * PACK + i] = total[e][i];
    __syncthreads();

    Element* const out = given.at<Element>(OUT, batch, head, query);
    volatile float* const partials = given.at<float>(PARTIALS, batch, head, query);
    for (int feature = thread; feature < WIDTH; feature += THREADS) {
        Partial warps[WARPS];
        UNROLLED for (int n = 0; n < WARPS; n++) warps[n] = {tops[n], sums[n], totals[n][feature]};
        const Partial all = merged(warps);
        if (busy == 1) {
            out[feature] = finished_from(all);
            continue;
        }
        volatile float* const to = partials + part * (WIDTH + 2);
        to[feature] = all.total;
        if (feature < 2) to[WIDTH + feature] = feature ? all.sum : all.top;
        __threadfence();
    }
    if (busy == 1) return;

    __syncthreads();
    if (thread == 0) {
        last = atomicInc(tickets + 1 + row, busy - 1) == unsigned(busy - 1);
        __threadfence();
    }
    __syncthreads();
    if (last) for (int feature = thread; feature < WIDTH; feature += THREADS) {
        Partial blocks[MOST_PARTS];
        UNROLLED for (int n = 0; n < MOST_PARTS; n++) {
            const volatile float* const from = partials + n * (WIDTH + 2);
            blocks[n] = {-INFINITE, 0, 0};
            if (n < busy) blocks[n] = {from[WIDTH], from[WIDTH + 1], from[feature]};
        }
        out[feature] = finished_from(merged(blocks));
    }
}
